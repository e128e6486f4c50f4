#include "node/description.h"

#include <stdlib.h>

#include "base/system.h"
#include "device/device.h"
#include "doctor/inventory.h"
#include "node/home.h"

enum { INVENTORY_SECONDS = 5 };

/* It is opened once, since a job may have all of a GPU's memory later. */
static json_t *describe_device(void)
{
    json_t *known = home_read(DEVICE_FILE);
    if (json_member(known, "device"))
        return known;
    json_decref(known);
    const char *name = getenv("YOKE_DEVICE");
    struct device *device = device_create(
        &(struct device_settings){.threads = 1, .name = name && *name ? name : "auto", .local_size = 1});
    known = json_pack("{s:o}", "device", json_of_text(device ? device_info(device)->name : error_message()));
    if (device && device_info(device)->memory)
        json_object_set_new(known, "device_memory_bytes",
                            json_integer((json_int_t)device_info(device)->memory));
    if (device)
        home_write(DEVICE_FILE, known);
    device_free(device);
    return known;
}

static json_t *list_links(const json_t *nics)
{
    json_t *links = json_new_array();
    for (size_t i = 0; i < json_array_size(nics); i++) {
        const json_t *nic = json_array_get(nics, i), *given = json_member(nic, "addresses");
        json_t *addresses = json_new_array();
        for (size_t k = 0; k < json_array_size(given); k++)
            json_array_append(addresses, json_member(json_array_get(given, k), "ip"));
        if (json_is_true(json_member(nic, "carrier")) &&
            (json_array_size(addresses) || json_member(nic, "device")))
            json_array_append_new(links,
                                  json_pack("{s:O?, s:O, s:O?}", "interface", json_member(nic, "interface"),
                                            "addresses", addresses, "rdma", json_member(nic, "device")));
        json_decref(addresses);
    }
    return links;
}

json_t *description_take(void)
{
    json_t *inventory = inventory_take(clock_now() + INVENTORY_SECONDS);
    json_t *description = inventory ? describe_device() : NULL;
    json_object_update_new(description, json_pack("{s:s, s:O, s:o}", "version", YOKE_VERSION, "memory_bytes",
                                                  json_member(inventory, "memory_bytes"), "links",
                                                  list_links(json_member(inventory, "outlets"))));
    json_decref(inventory);
    return description;
}
