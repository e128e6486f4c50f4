#include "engine/speculative/ngram.h"

#include "base/memory.h"

static size_t length_at(const int32_t *tokens, size_t count, size_t distance)
{
    size_t length = 0, most = smaller(count - distance, LONGEST_MATCH);
    while (length < most && tokens[count - 1 - length] == tokens[count - 1 - length - distance])
        length++;
    return length;
}

static size_t apart(size_t a, size_t b)
{
    return larger(a, b) - smaller(a, b);
}

struct ngram_match ngram_find(const int32_t *tokens, size_t count, size_t habit)
{
    struct ngram_match best = {.distance = habit && habit <= count ? habit : 1};
    best.length = length_at(tokens, count, best.distance);
    for (size_t distance = 1; distance < count; distance++) {
        bool nearer = apart(distance, habit) < apart(best.distance, habit);
        if (best.length == LONGEST_MATCH && !nearer && distance >= habit)
            break;
        if (tokens[count - 1] != tokens[count - 1 - distance])
            continue;
        size_t length = length_at(tokens, count, distance);
        if (length > best.length || (length == best.length && nearer))
            best = (struct ngram_match){distance, length};
    }
    return best;
}
