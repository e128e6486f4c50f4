#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "base/memory_tracker.h"
#include "image/decoders.h"

/* Encoders write about ten. Each goes over the whole image, and may take only a few bytes of the file. */
enum { MOST_SCANS = 100 };

struct jpeg_reader {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    size_t claimed; /* bytes that libjpeg allocates */
};

static void give_up(j_common_ptr info)
{
    char reason[JMSG_LENGTH_MAX];
    info->err->format_message(info, reason);
    (void)damaged_image("JPEG", reason);
    longjmp(((struct jpeg_reader *)info)->escape, 1);
}

/* Some cameras write no end marker. With a single Huffman scan, another warning tells if pixels are lost. */
static bool needs_end_marker(const struct jpeg_decompress_struct *info)
{
    return info->progressive_mode || info->arith_code || info->comps_in_scan != info->num_components;
}

/* libjpeg only warns of lost pixels, and makes them grey. Its other warnings are about harmless quirks. */
static void judge_warning(j_common_ptr info, int level)
{
    int code = info->err->msg_code;
    if (level < 0 && ((code == JWRN_JPEG_EOF && needs_end_marker((j_decompress_ptr)info)) ||
                      code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
        give_up(info);
}

static void count_scans(j_common_ptr info)
{
    struct jpeg_reader *reader = (struct jpeg_reader *)info;
    if (reader->info.input_scan_number > MOST_SCANS) {
        error_set("it is a progressive JPEG file with more than the limit of %d scans", MOST_SCANS);
        longjmp(reader->escape, 1);
    }
}

/* Files hold CMYK inverted, as Photoshop writes it. */
static void convert_cmyk(struct bitmap *bitmap)
{
    const uint8_t *cmyk = bitmap->pixels;
    for (size_t i = 0; i < bitmap->width * bitmap->height; i++, cmyk += CHANNELS + 1) {
        unsigned white = cmyk[CHANNELS];
        for (size_t channel = 0; channel < CHANNELS; channel++)
            bitmap->pixels[i * CHANNELS + channel] = (cmyk[channel] * white + 127) / 255;
    }
}

static bool read_pixels(struct jpeg_reader *reader, struct image_reader *file_reader)
{
    struct jpeg_decompress_struct *info = &reader->info;
    jpeg_mem_src(info, file_reader->file, file_reader->size);
    jpeg_save_markers(info, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(info, TRUE);
    for (jpeg_saved_marker_ptr marker = info->marker_list; marker && !file_reader->orientation;
         marker = marker->next)
        file_reader->orientation = exif_orientation(marker->data, marker->data_length);
    bool is_cmyk = info->jpeg_color_space == JCS_CMYK || info->jpeg_color_space == JCS_YCCK;
    size_t width = info->image_width, height = info->image_height, channels = CHANNELS + is_cmyk;
    size_t coefficients = jpeg_has_multiple_scans(info) ? width * height * info->num_components : 0;
    if (!bitmap_create(&file_reader->bitmap, width, height, channels) ||
        !memory_claim(coefficients * sizeof(JCOEF)))
        return false;
    reader->claimed = coefficients * sizeof(JCOEF);
    info->out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(info);
    while (info->output_scanline < height)
        jpeg_read_scanlines(
            info, &(JSAMPROW){file_reader->bitmap.pixels + info->output_scanline * width * channels}, 1);
    if (is_cmyk)
        convert_cmyk(&file_reader->bitmap);
    return true;
}

static bool read_or_escape(struct jpeg_reader *reader, struct image_reader *file_reader)
{
    if (setjmp(reader->escape))
        return false;
    jpeg_create_decompress(&reader->info);
    reader->info.progress = &reader->progress;
    return read_pixels(reader, file_reader);
}

bool decode_jpeg(struct image_reader *file_reader)
{
    struct jpeg_reader reader = {.progress.progress_monitor = count_scans};
    reader.info.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = give_up;
    reader.errors.emit_message = judge_warning;
    bool ok = read_or_escape(&reader, file_reader);
    jpeg_destroy_decompress(&reader.info);
    memory_unclaim(reader.claimed);
    return ok;
}
