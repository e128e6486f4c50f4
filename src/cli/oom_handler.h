/* Ends the program in good order when there is no memory for a piece of JSON. */
#pragma once

void oom_handler_install(void);
