/* Sorts a step's picks by expert, and cuts each expert's into tiles. The picks of experts that other ranks
 * hold come last, in tiles that only write zeros. Tiles that are left over are empty. One block does it all.
 */

INLINE uint bucket_of(int pick, struct moe_sort_arguments a)
{
    return lesser((uint)pick - a.first_expert, a.experts);
}

KERNEL(moe_sort, MOST_BLOCK_THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE struct expert_tile, tiles, 0);
    BUFFER(DEVICE const int, picks, 1);
    ARGUMENTS(struct moe_sort_arguments, a);
    SHARED(uint, counts, MOST_ROUTED_EXPERTS + 1);
    DEVICE uint *order = (DEVICE uint *)(tiles + a.tiles);
    for (uint bucket = thread_index; bucket <= a.experts; bucket += thread_count) {
        uint count = 0;
        for (uint line = 0; line < a.lines; line++)
            count += bucket_of(picks[line], a) == bucket;
        counts[bucket] = count;
    }
    barrier();
    for (uint bucket = thread_index; bucket <= a.experts; bucket += thread_count) {
        uint first = 0, tile = 0, count = counts[bucket];
        if (count == 0 && bucket < a.experts)
            continue;
        for (uint earlier = 0; earlier < bucket; earlier++) {
            first += counts[earlier];
            tile += (counts[earlier] + a.tile_lines - 1) / a.tile_lines;
        }
        for (uint line = 0, place = first; place < first + count; line++)
            if (bucket_of(picks[line], a) == bucket)
                order[place++] = line;
        for (uint done = 0; bucket < a.experts ? done < count : tile < a.tiles;
             done += a.tile_lines, tile++) {
            tiles[tile].expert = bucket < a.experts ? bucket : ~0u;
            tiles[tile].first = first + lesser(done, count);
            tiles[tile].count = lesser(count - lesser(done, count), a.tile_lines);
        }
    }
}
