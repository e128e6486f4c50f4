/* Finds the addresses and cables of hosts that have no hostfile, by running the doctor. That is done again
 * only when a host is new or its addresses have changed, and only between two jobs. */
#pragma once

#include "launch/rank_handle.h"

#define SURVEY_FLAG "--survey" /* of `yoke doctor` */

/* A zeroed survey has not begun. */
struct link_survey {
    enum { SURVEY_NEW, SURVEY_RUNNING, SURVEY_DONE } stage;
    struct process doctor;
    struct buffer output;
    double deadline;
};

/* Does what can be done now for these members, whose agents have answered, and returns whether it is done.
 * After a survey that failed, they use the addresses at which they were reached. */
bool link_survey_advance(struct link_survey *survey, struct hosts *hosts, struct rank_handle *const *members,
                         int count);
void link_survey_free(struct link_survey *survey);
