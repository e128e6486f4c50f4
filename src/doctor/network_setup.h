/* The commands that would set the hosts' networks up. They are printed, and never run. */
#pragma once

#include "doctor/topology.h"

#define RUN_COMMANDS "Run the network commands below, and then the doctor again."

/* Finds the wires whose ends are not in one network, and gives each a network that no host has. */
void network_setup_advise(struct topology *topology);

/* Adds the command that brings an network interface up. */
void raise_nic(struct topology *topology, const struct nic *nic);
