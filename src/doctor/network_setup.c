#include "doctor/network_setup.h"

#include <string.h>

#define WORDS(...) ((const char *[]){"sudo", __VA_ARGS__, NULL})

/* Private ranges, in the order tried. The first is one that home routers and Docker leave alone. */
static const uint32_t RANGES[] = {0x0afb0000 /* 10.251 */, 0xac1d0000 /* 172.29 */, 0xc0a80000 /* 192.168 */};
enum { RANGE_SIZE = 1 << 16, MOST_ENDS = 1024 };

struct wire {
    struct nic *ends[MOST_ENDS]; /* one for each interface */
    int count;
};

static void add_command(struct topology *topology, int host, const char *const *words)
{
    json_t *commands = topology->sites[host].commands;
    json_t *command = json_of_text(topology_command(topology, words));
    bool repeated = false;
    for (size_t i = 0; i < json_array_size(commands); i++)
        repeated = repeated || json_equal(command, json_array_get(commands, i));
    topology->failed |= !repeated && json_array_append(commands, command) != 0;
    json_decref(command);
}

void raise_nic(struct topology *topology, const struct nic *nic)
{
    add_command(topology, nic->host,
                topology->sites[nic->host].mac ? WORDS("ifconfig", nic->interface, "up")
                                               : WORDS("ip", "link", "set", "dev", nic->interface, "up"));
}

static const char *dotted(struct topology *topology, uint32_t number)
{
    return topology_text(topology, "%u.%u.%u.%u", number >> 24, number >> 16 & 255, number >> 8 & 255,
                         number & 255);
}

static bool is_in_use(const struct topology *topology, const struct network_address *network)
{
    for (int host = 0; host < topology->count; host++)
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            for (int i = 0; i < nic->address_count; i++)
                if (networks_overlap(&nic->addresses[i], network))
                    return true;
    return false;
}

/* `taken` counts the addresses of all ranges that have been passed. */
static bool choose_network(const struct topology *topology, int ends, size_t *taken,
                           struct network_address *network)
{
    *network = (struct network_address){.four = true, .prefix = 30};
    size_t size = 4;
    for (; size < (size_t)ends + 2; size *= 2)
        network->prefix--;
    for (*taken = round_up(*taken, size); *taken < COUNT_OF(RANGES) * RANGE_SIZE;) {
        network->number = RANGES[*taken / RANGE_SIZE] + *taken % RANGE_SIZE;
        *taken += size;
        if (!is_in_use(topology, network))
            return true;
    }
    return false;
}

/* These are mlx.distributed_config's. The bridge would take the cables' traffic, and loop it round a ring. */
static void address_mac(struct topology *topology, const struct wire *wire, int end,
                        const struct network_address *network)
{
    const struct nic *nic = wire->ends[end];
    const char *ip = dotted(topology, network->number + 1 + end),
               *mask = dotted(topology, ~0U << (32 - network->prefix));
    if (json_member(nic->info, "thunderbolt"))
        add_command(topology, nic->host, WORDS("ifconfig", "bridge0", "down"));
    add_command(topology, nic->host, WORDS("ifconfig", nic->interface, "inet", ip, "netmask", mask));
    if (wire->count == 2)
        add_command(topology, nic->host,
                    WORDS("route", "change", dotted(topology, network->number + 1 + !end), "-interface",
                          nic->interface));
}

/* Whether an address was meant for a cable to another host, which this is not. */
static bool is_misplaced(const struct topology *topology, const struct nic *nic,
                         const struct network_address *address)
{
    for (int host = 0; host < topology->count; host++)
        for (struct nic *other = topology->sites[host].nics; other != topology->sites[host].end; other++)
            if (!topology_together(topology, host, nic->host) && nics_network(nic, other) == address)
                return true;
    return false;
}

/* RDMA uses an interface's first address, so a device must lose its old ones. */
static void address_linux(struct topology *topology, const struct nic *nic, uint32_t number, int prefix)
{
    for (const struct network_address *old = nic->addresses; old < nic->addresses + nic->address_count; old++)
        if (old->four && (nic->device || is_misplaced(topology, nic, old)))
            add_command(topology, nic->host,
                        WORDS("ip", "address", "delete",
                              topology_text(topology, "%s/%d", old->ip, old->prefix), "dev", nic->interface));
    add_command(topology, nic->host,
                WORDS("ip", "address", "add",
                      topology_text(topology, "%s/%d", dotted(topology, number), prefix), "dev",
                      nic->interface));
}

static const char *describe(struct topology *topology, const struct nic *nic)
{
    const char *ip = "no IPv4 address";
    for (int i = nic->address_count - 1; i >= 0; i--)
        if (nic->addresses[i].four)
            ip = topology_text(topology, "%s/%d", nic->addresses[i].ip, nic->addresses[i].prefix);
    return topology_text(topology, "%s on %s (%s)", nic->interface, topology->sites[nic->host].name, ip);
}

static void give_network(struct topology *topology, const struct wire *wire, size_t *taken)
{
    struct network_address network;
    bool found = choose_network(topology, wire->count, taken, &network), works = false, bridged = false;
    for (int end = 0; end < wire->count; end++) {
        const struct nic *nic = wire->ends[end];
        const struct topology_host *site = &topology->sites[nic->host];
        const struct nic *login = site_address(site, site->ip);
        works = works || nic->carries;
        bridged = bridged || (json_member(nic->info, "thunderbolt") && login &&
                              strcmp(login->interface, "bridge0") == 0);
        if (found && site->mac)
            address_mac(topology, wire, end, &network);
        else if (found)
            address_linux(topology, nic, network.number + 1 + end, network.prefix);
    }
    const char *problem =
        topology_text(topology, "%s is cabled to %s%s, but they are not in one network%s",
                      describe(topology, wire->ends[0]), describe(topology, wire->ends[1]),
                      wire->count > 2 ? topology_text(topology, " and %d more", wire->count - 2) : "",
                      works ? ", which TCP and MLX need" : "");
    topology_find(topology, works ? NOTE : FAULT, wire->ends[0]->host, problem,
                  !found    ? "Give them addresses in a network of their own."
                  : bridged ? RUN_COMMANDS
                      " They end ssh over the Thunderbolt Bridge, so first join the hosts to a LAN."
                            : RUN_COMMANDS);
}

/* The network is somebody's, and which of its addresses are free cannot be known from here. */
static void advise_latecomers(struct topology *topology, const struct wire *wire, const struct nic *member)
{
    for (int end = 0; end < wire->count; end++) {
        struct nic *nic = wire->ends[end];
        bool belongs = nic->carries || !nic->device;
        for (int other = 0; other < wire->count; other++)
            belongs = belongs || nics_network(nic, wire->ends[other]);
        if (belongs || nic->explained)
            continue;
        topology_explain(topology, nic);
        topology_find(topology, FAULT, nic->host,
                      topology_text(topology, "%s shares a switch with %s, but not its network",
                                    describe(topology, nic), describe(topology, member)),
                      "Give it a free address in that network.");
    }
}

/* An interface that carries TCP keeps its address, for ssh may depend on it. */
static const struct nic *find_member(const struct topology *topology, const struct wire *wire)
{
    for (int end = 0; end < wire->count; end++) {
        const struct nic *nic = wire->ends[end];
        const struct topology_host *site = &topology->sites[nic->host];
        bool settled = (nic->carries && !nic->cables) || site_address(site, site->ip) == nic;
        for (int other = 0; other < wire->count; other++)
            settled = settled || nics_network(nic, wire->ends[other]);
        if (settled)
            return nic;
    }
    return NULL;
}

static void gather(const struct topology *topology, int number, struct wire *wire)
{
    wire->count = 0;
    for (int host = 0; host < topology->count; host++) {
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++) {
            bool wanted = nic->wire == number && nic->interface && !nic_is(nic, "infiniband");
            for (int end = 0; wanted && end < wire->count; end++)
                wanted = !topology_together(topology, host, wire->ends[end]->host) ||
                         strcmp(nic->interface, wire->ends[end]->interface) != 0;
            if (wanted && wire->count < MOST_ENDS)
                wire->ends[wire->count++] = nic;
        }
    }
}

static void explain_wire(struct topology *topology, int number)
{
    for (int host = 0; host < topology->count; host++)
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            nic->explained |= nic->wire == number;
}

/* Wires are numbered as their discovery packets happened to come. Each is taken at its first end, so that the
 * same cabling always gets the same commands. */
void network_setup_advise(struct topology *topology)
{
    size_t taken = 0;
    struct wire wire;
    for (int host = 0; host < topology->count; host++) {
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++) {
            if (!nic->wire)
                continue;
            gather(topology, nic->wire, &wire);
            if (wire.count < 2 || wire.ends[0] != nic)
                continue;
            const struct nic *member = find_member(topology, &wire);
            if (member) {
                advise_latecomers(topology, &wire, member);
            } else {
                give_network(topology, &wire, &taken);
                explain_wire(topology, nic->wire);
            }
        }
    }
}
