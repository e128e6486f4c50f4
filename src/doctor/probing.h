/* Fills a topology: has each host describe itself, and finds which interfaces share a wire. pair_tests.h does
 * the rest. */
#pragma once

#include "doctor/topology.h"

/* A host has `seconds` for each step. `note` takes news of progress. `signal` receives one that cut the work
 * short, or 0. What is wrong with a host is a finding, and no failure. The process must have one thread, and
 * ignore SIGPIPE. */
bool probe_hosts(struct topology *topology, double seconds, void (*note)(const char *text), int *signal);
