#include <png.h>

#include "image/decoders.h"

static void give_up(png_structp png, const char *reason)
{
    (void)damaged_image("PNG", reason);
    png_longjmp(png, 1);
}

static void ignore_warning(png_structp png, const char *text)
{
    (void)png, (void)text;
}

static void read_bytes(png_structp png, png_bytep bytes, size_t size)
{
    if (image_reader_take(png_get_io_ptr(png), bytes, size) < size)
        png_error(png, "it is cut off");
}

static bool read_pixels(png_structp png, png_infop info, struct image_reader *file_reader)
{
    struct bitmap *bitmap = &file_reader->bitmap;
    if (setjmp(png_jmpbuf(png)))
        return false;
    png_set_read_fn(png, file_reader, read_bytes);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* ours have a better message */
    /* Of the optional chunks this leaves tRNS and eXIf. Others may be compressed, and of any size. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    png_read_info(png, info);
    if (!bitmap_create(bitmap, png_get_image_width(png, info), png_get_image_height(png, info), CHANNELS + 1))
        return false;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, UINT16_MAX, PNG_FILLER_AFTER);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; pass++)
        for (size_t y = 0; y < bitmap->height; y++)
            png_read_row(png, bitmap->pixels + y * bitmap->width * (CHANNELS + 1), NULL);
    bitmap_blend_onto_white(bitmap, bitmap->pixels);
    return true;
}

/* EXIF data may follow the pixels. Damage there loses none of those. */
static void read_rest(png_structp png, png_infop info)
{
    if (setjmp(png_jmpbuf(png)) == 0)
        png_read_end(png, info);
}

bool decode_png(struct image_reader *file_reader)
{
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, give_up, ignore_warning);
    png_infop info = png_create_info_struct(png);
    bool ok = info ? read_pixels(png, info, file_reader) : failure("out of memory for the PNG decoder");
    png_uint_32 size;
    png_bytep exif;
    if (ok)
        read_rest(png, info);
    if (ok && png_get_eXIf_1(png, info, &size, &exif))
        file_reader->orientation = exif_orientation(exif, size);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}
