#include "doctor/network_setup.h"

#include <string.h>

#define WORDS(...) ((const char *[]){"sudo", __VA_ARGS__, NULL})

/* Private ranges, in the order tried. The first is one that home routers and Docker leave alone. */
static const uint32_t RANGES[] = {0x0afb0000 /* 10.251 */, 0xac1d0000 /* 172.29 */, 0xc0a80000 /* 192.168 */};
enum { RANGE_SIZE = 1 << 16, MOST_ENDS = 1024 };

struct wire {
    struct outlet *ends[MOST_ENDS]; /* one for each interface */
    int count;
};

static void add_command(struct topology *survey, int host, const char *const *words)
{
    json_t *commands = survey->sites[host].commands;
    json_t *command = json_of_text(survey_command(survey, words));
    bool repeated = false;
    for (size_t i = 0; i < json_array_size(commands); i++)
        repeated = repeated || json_equal(command, json_array_get(commands, i));
    survey->failed |= !repeated && json_array_append(commands, command) != 0;
    json_decref(command);
}

void raise_outlet(struct topology *survey, const struct outlet *outlet)
{
    add_command(survey, outlet->host,
                survey->sites[outlet->host].mac ? WORDS("ifconfig", outlet->interface, "up")
                                                : WORDS("ip", "link", "set", "dev", outlet->interface, "up"));
}

static const char *dotted(struct topology *survey, uint32_t number)
{
    return survey_text(survey, "%u.%u.%u.%u", number >> 24, number >> 16 & 255, number >> 8 & 255,
                       number & 255);
}

static bool is_in_use(const struct topology *survey, const struct network_address *network)
{
    for (int host = 0; host < survey->count; host++)
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            for (int i = 0; i < outlet->address_count; i++)
                if (networks_overlap(&outlet->addresses[i], network))
                    return true;
    return false;
}

/* `taken` counts the addresses of all ranges that have been passed. */
static bool choose_network(const struct topology *survey, int ends, size_t *taken,
                           struct network_address *network)
{
    *network = (struct network_address){.four = true, .prefix = 30};
    size_t size = 4;
    for (; size < (size_t)ends + 2; size *= 2)
        network->prefix--;
    for (*taken = round_up(*taken, size); *taken < COUNT_OF(RANGES) * RANGE_SIZE;) {
        network->number = RANGES[*taken / RANGE_SIZE] + *taken % RANGE_SIZE;
        *taken += size;
        if (!is_in_use(survey, network))
            return true;
    }
    return false;
}

/* These are mlx.distributed_config's. The bridge would take the cables' traffic, and loop it round a ring. */
static void address_mac(struct topology *survey, const struct wire *wire, int end,
                        const struct network_address *network)
{
    const struct outlet *outlet = wire->ends[end];
    const char *ip = dotted(survey, network->number + 1 + end),
               *mask = dotted(survey, ~0U << (32 - network->prefix));
    if (json_member(outlet->facts, "thunderbolt"))
        add_command(survey, outlet->host, WORDS("ifconfig", "bridge0", "down"));
    add_command(survey, outlet->host, WORDS("ifconfig", outlet->interface, "inet", ip, "netmask", mask));
    if (wire->count == 2)
        add_command(survey, outlet->host,
                    WORDS("route", "change", dotted(survey, network->number + 1 + !end), "-interface",
                          outlet->interface));
}

/* Whether an address was meant for a cable to another host, which this is not. */
static bool is_misplaced(const struct topology *survey, const struct outlet *outlet,
                         const struct network_address *address)
{
    for (int host = 0; host < survey->count; host++)
        for (struct outlet *other = survey->sites[host].outlets; other != survey->sites[host].end; other++)
            if (!survey_together(survey, host, outlet->host) && outlets_network(outlet, other) == address)
                return true;
    return false;
}

/* RDMA uses an interface's first address, so a device must lose its old ones. */
static void address_linux(struct topology *survey, const struct outlet *outlet, uint32_t number, int prefix)
{
    for (const struct network_address *old = outlet->addresses;
         old < outlet->addresses + outlet->address_count; old++)
        if (old->four && (outlet->device || is_misplaced(survey, outlet, old)))
            add_command(survey, outlet->host,
                        WORDS("ip", "address", "delete", survey_text(survey, "%s/%d", old->ip, old->prefix),
                              "dev", outlet->interface));
    add_command(survey, outlet->host,
                WORDS("ip", "address", "add", survey_text(survey, "%s/%d", dotted(survey, number), prefix),
                      "dev", outlet->interface));
}

static const char *describe(struct topology *survey, const struct outlet *outlet)
{
    const char *ip = "no IPv4 address";
    for (int i = outlet->address_count - 1; i >= 0; i--)
        if (outlet->addresses[i].four)
            ip = survey_text(survey, "%s/%d", outlet->addresses[i].ip, outlet->addresses[i].prefix);
    return survey_text(survey, "%s on %s (%s)", outlet->interface, survey->sites[outlet->host].name, ip);
}

static void give_network(struct topology *survey, const struct wire *wire, size_t *taken)
{
    struct network_address network;
    bool found = choose_network(survey, wire->count, taken, &network), works = false, bridged = false;
    for (int end = 0; end < wire->count; end++) {
        const struct outlet *outlet = wire->ends[end];
        const struct topology_host *site = &survey->sites[outlet->host];
        const struct outlet *login = site_address(site, site->ip);
        works = works || outlet->carries;
        bridged = bridged || (json_member(outlet->facts, "thunderbolt") && login &&
                              strcmp(login->interface, "bridge0") == 0);
        if (found && site->mac)
            address_mac(survey, wire, end, &network);
        else if (found)
            address_linux(survey, outlet, network.number + 1 + end, network.prefix);
    }
    const char *problem =
        survey_text(survey, "%s is cabled to %s%s, but they are not in one network%s",
                    describe(survey, wire->ends[0]), describe(survey, wire->ends[1]),
                    wire->count > 2 ? survey_text(survey, " and %d more", wire->count - 2) : "",
                    works ? ", which TCP and MLX need" : "");
    survey_find(survey, works ? NOTE : FAULT, wire->ends[0]->host, problem,
                !found    ? "Give them addresses in a network of their own."
                : bridged ? RUN_COMMANDS
                    " They end ssh over the Thunderbolt Bridge, so first join the hosts to a LAN."
                          : RUN_COMMANDS);
}

/* The network is somebody's, and which of its addresses are free cannot be known from here. */
static void advise_latecomers(struct topology *survey, const struct wire *wire, const struct outlet *member)
{
    for (int end = 0; end < wire->count; end++) {
        struct outlet *outlet = wire->ends[end];
        bool belongs = outlet->carries || !outlet->device;
        for (int other = 0; other < wire->count; other++)
            belongs = belongs || outlets_network(outlet, wire->ends[other]);
        if (belongs || outlet->explained)
            continue;
        survey_explain(survey, outlet);
        survey_find(survey, FAULT, outlet->host,
                    survey_text(survey, "%s shares a switch with %s, but not its network",
                                describe(survey, outlet), describe(survey, member)),
                    "Give it a free address in that network.");
    }
}

/* An interface that carries TCP keeps its address, for ssh may depend on it. */
static const struct outlet *find_member(const struct topology *survey, const struct wire *wire)
{
    for (int end = 0; end < wire->count; end++) {
        const struct outlet *outlet = wire->ends[end];
        const struct topology_host *site = &survey->sites[outlet->host];
        bool settled = (outlet->carries && !outlet->cables) || site_address(site, site->ip) == outlet;
        for (int other = 0; other < wire->count; other++)
            settled = settled || outlets_network(outlet, wire->ends[other]);
        if (settled)
            return outlet;
    }
    return NULL;
}

static void gather(const struct topology *survey, int number, struct wire *wire)
{
    wire->count = 0;
    for (int host = 0; host < survey->count; host++) {
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end;
             outlet++) {
            bool wanted = outlet->wire == number && outlet->interface && !outlet_is(outlet, "infiniband");
            for (int end = 0; wanted && end < wire->count; end++)
                wanted = !survey_together(survey, host, wire->ends[end]->host) ||
                         strcmp(outlet->interface, wire->ends[end]->interface) != 0;
            if (wanted && wire->count < MOST_ENDS)
                wire->ends[wire->count++] = outlet;
        }
    }
}

static void explain_wire(struct topology *survey, int number)
{
    for (int host = 0; host < survey->count; host++)
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            outlet->explained |= outlet->wire == number;
}

/* Wires are numbered as their beacons happened to come. Each is taken at its first end, so that the same
 * cabling always gets the same commands. */
void address_wires(struct topology *survey)
{
    size_t taken = 0;
    struct wire wire;
    for (int host = 0; host < survey->count; host++) {
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end;
             outlet++) {
            if (!outlet->wire)
                continue;
            gather(survey, outlet->wire, &wire);
            if (wire.count < 2 || wire.ends[0] != outlet)
                continue;
            const struct outlet *member = find_member(survey, &wire);
            if (member) {
                advise_latecomers(survey, &wire, member);
            } else {
                give_network(survey, &wire, &taken);
                explain_wire(survey, outlet->wire);
            }
        }
    }
}
