/* Where yoke's files are, as seen from its program or its shared library. Release the results with free. */
#pragma once

/* The folder of whichever of the two this code is in. */
char *installation_folder(void);

/* YOKE_PROGRAM, or else the program that belongs to this code. */
char *installation_program(void);
