/* Finds the paired machines among a job's hosts. */
#pragma once

#include "launch/hosts.h"

/* Marks the hosts that bear a paired machine's name. This machine's is local. */
bool paired_hosts_mark(struct hosts *hosts);

/* Adds this machine, and then all others. With a `note`, those that do not answer are left out, and it is
 * told.
 */
bool paired_hosts_add_all(struct hosts *hosts, void (*note)(const char *line));

/* For `update_hosts` of a job. The second also adds machines that were paired since. */
void paired_hosts_update(struct hosts *hosts);
void paired_hosts_update_all(struct hosts *hosts);
