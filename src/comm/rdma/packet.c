#include "comm/rdma/packet.h"

#include <xxhash.h>

uint64_t packet_sum_data(const struct packet *packet, uint64_t seed)
{
    return XXH3_64bits_withSeed(packet + 1, packet->size, seed);
}

uint64_t packet_sum(const struct packet *packet, uint64_t data_sum)
{
    return XXH3_64bits_withSeed((const char *)packet + sizeof packet->checksum,
                                sizeof *packet - sizeof packet->checksum, data_sum);
}
