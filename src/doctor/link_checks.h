/* The part of the diagnosis that is about what lies between two hosts. It passes over interfaces that are
 * explained. */
#pragma once

#include "doctor/topology.h"

void check_pair(struct topology *topology, int a, int b); /* a comes before b */

/* Holds what a hostfile says of a host against what was found. */
void check_claims(struct topology *topology, int host);
