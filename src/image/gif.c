/* giflib's DGifSlurp would decode every frame, so this reads record by record up to the first. */
#include <gif_lib.h>
#include <string.h>

#include "image/decoders.h"

static int read_bytes(GifFileType *gif, GifByteType *bytes, int size)
{
    return (int)image_reader_take(gif->UserData, bytes, size);
}

static bool fail_with(int code)
{
    const char *reason = GifErrorString(code);
    return damaged_image("GIF", reason ? reason : "it has no frame");
}

static bool read_extension(GifFileType *gif, GraphicsControlBlock *control)
{
    int code;
    GifByteType *block;
    if (DGifGetExtension(gif, &code, &block) == GIF_ERROR)
        return false;
    if (block && code == GRAPHICS_EXT_FUNC_CODE)
        DGifExtensionToGCB(block[0], block + 1, control);
    while (block)
        if (DGifGetExtensionNext(gif, &block) == GIF_ERROR)
            return false;
    return true;
}

static bool find_first_frame(GifFileType *gif, GraphicsControlBlock *control)
{
    for (GifRecordType type; DGifGetRecordType(gif, &type) == GIF_OK;) {
        if (type == IMAGE_DESC_RECORD_TYPE)
            return DGifGetImageDesc(gif) == GIF_OK;
        if (type != EXTENSION_RECORD_TYPE || !read_extension(gif, control))
            break;
    }
    return false;
}

static void paint_line(const GifFileType *gif, const GifPixelType *line, int transparent, uint8_t *out)
{
    const ColorMapObject *map = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    for (int x = 0; x < gif->Image.Width; x++, out += CHANNELS) {
        GifColorType color = map && line[x] < map->ColorCount ? map->Colors[line[x]]
                                                              : (GifColorType){line[x], line[x], line[x]};
        if (line[x] != transparent)
            memcpy(out, (uint8_t[]){color.Red, color.Green, color.Blue}, CHANNELS);
    }
}

static bool read_lines(GifFileType *gif, int transparent, GifPixelType *line, struct bitmap *bitmap)
{
    static const struct {
        int first, step;
    } passes[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}};
    const GifImageDesc *frame = &gif->Image;
    for (size_t pass = 0; pass < (frame->Interlace ? COUNT_OF(passes) : 1); pass++)
        for (int y = passes[pass].first; y < frame->Height; y += frame->Interlace ? passes[pass].step : 1) {
            if (DGifGetLine(gif, line, frame->Width) == GIF_ERROR)
                return fail_with(gif->Error);
            paint_line(gif, line, transparent, bitmap_at(bitmap, frame->Left, frame->Top + y));
        }
    return true;
}

/* A frame may reach beyond the screen. What it leaves of that is transparent, as in browsers. */
static bool read_pixels(GifFileType *gif, struct bitmap *bitmap)
{
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    const GifImageDesc *frame = &gif->Image;
    if (!find_first_frame(gif, &control))
        return fail_with(gif->Error);
    if (!bitmap_check_size(frame->Width, frame->Height) ||
        !bitmap_create(bitmap, larger(gif->SWidth, frame->Left + frame->Width),
                       larger(gif->SHeight, frame->Top + frame->Height), CHANNELS))
        return false;
    memset(bitmap->pixels, UINT8_MAX, bitmap_bytes(bitmap));
    GifPixelType *line = allocate(frame->Width, sizeof *line);
    bool ok = line && read_lines(gif, control.TransparentColor, line, bitmap);
    deallocate(line);
    return ok;
}

bool decode_gif(struct image_reader *file_reader)
{
    int code = 0;
    GifFileType *gif = DGifOpen(file_reader, read_bytes, &code);
    if (!gif)
        return fail_with(code ? code : D_GIF_ERR_NO_SCRN_DSCR);
    bool ok = read_pixels(gif, &file_reader->bitmap);
    DGifCloseFile(gif, &code);
    return ok;
}
