/* What a build without ggml has in the place of the other files that use it. */
#include "device/ggml/gpu.h"

bool ggml_device_is_likely(void)
{
    return false;
}

void ggml_device_list(struct buffer *lines)
{
    (void)lines;
}

struct device *ggml_device_create(const struct device_settings *settings, const struct device_traits *traits,
                                  const struct gpu_wish *wish)
{
    (void)settings;
    (void)traits;
    (void)wish;
    error_set("this yoke was built without ggml, which GPUs need; run `make ggml`, and then `make` again");
    return NULL;
}
