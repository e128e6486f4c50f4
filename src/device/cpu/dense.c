#include "device/cpu/dense.h"

void dense_multiply(const struct kernels *kernels, struct strided_rows x, const float *panel, size_t depth,
                    float *sums)
{
    const struct weight_layout layout = layout_of(&(struct format){.code = CODE_F32, .bits = 32});
    const void *lines[MOST_KERNEL_TOKENS];
    for (size_t first = 0, count; first < x.count; first += count) {
        count = smaller(MOST_KERNEL_TOKENS, x.count - first);
        for (size_t i = 0; i < count; i++)
            lines[i] = x.first + (first + i) * x.pitch;
        kernels->multiply[FORM_FLOATS](&(struct panel){&layout, (const uint8_t *)panel, depth, .ahead = 0},
                                       lines, count, sums + first * PANEL);
    }
}

void dense_pack(struct strided_rows from, size_t width, float *panel)
{
    for (size_t i = 0; i < from.count; i++, panel += PANEL) {
        if (width >= PANEL)
            memcpy(panel, from.first + i * from.pitch, PANEL * sizeof *panel);
        else
            memcpy(memset(panel, 0, PANEL * sizeof *panel), from.first + i * from.pitch,
                   width * sizeof *panel);
    }
}

void dense_transpose(struct strided_rows from, size_t width, float *to, size_t pitch)
{
    size_t lines = from.count - from.count % 4, columns = width - width % 4;
    for (size_t column = 0; column < columns; column += 4)
        for (size_t i = 0; i < lines; i += 4)
            transpose_square(from.first + i * from.pitch + column, from.pitch, to + column * pitch + i,
                             pitch);
    for (size_t i = 0; i < from.count; i++)
        for (size_t column = i < lines ? columns : 0; column < width; column++)
            memcpy(to + column * pitch + i, from.first + i * from.pitch + column, sizeof *to);
}

static float sum_of_parts(float parts[PARTS])
{
    for (size_t half = PARTS / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++)
            parts[i] += parts[half + i];
    return parts[0];
}

float dense_sum(const float *x, size_t count)
{
    float parts[PARTS] = {0};
    for (; count >= PARTS; count -= PARTS, x += PARTS)
        for (size_t i = 0; i < PARTS; i++)
            parts[i] += x[i];
    for (size_t i = 0; i < count; i++)
        parts[i] += x[i];
    return sum_of_parts(parts);
}

float dense_dot(const float *a, const float *b, size_t count)
{
    float parts[PARTS] = {0};
    for (; count >= PARTS; count -= PARTS, a += PARTS, b += PARTS)
        for (size_t i = 0; i < PARTS; i++)
            parts[i] += a[i] * b[i];
    for (size_t i = 0; i < count; i++)
        parts[i] += a[i] * b[i];
    return sum_of_parts(parts);
}
