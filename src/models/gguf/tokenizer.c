#include "models/gguf/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "text/tokenizer/pipeline.h"

enum token_type { UNKNOWN_TOKEN = 2, CONTROL_TOKEN, USER_DEFINED_TOKEN, UNUSED_TOKEN };

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define PLAIN_WORDS(digits) CONTRACTIONS "|" LEAD "\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define CASED_WORDS(ending, digits)                                                                          \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending "|" digits                           \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES
#define GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* A file only names its pre-tokenizer. These are the patterns of the models' own tokenizer.json. As in
 * llama.cpp, there is no normaliser. */
static const struct pre_tokenizer {
    const char *names; /* each between spaces */
    const char *patterns[3];
    bool ignore_merges, adds_bos;
} PRE_TOKENIZERS[] = {
    {" llama-bpe llama3 llama-v3 falcon3 ", {PLAIN_WORDS("\\p{N}{1,3}")}, true, .adds_bos = true},
    {" glm4 glm5 ", {PLAIN_WORDS("\\p{N}{1,3}")}, .ignore_merges = true},
    {" dbrx smaug-bpe chatglm-bpe ", .patterns = {PLAIN_WORDS("\\p{N}{1,3}")}},
    {" qwen2 deepseek-r1-qwen ", .patterns = {PLAIN_WORDS("\\p{N}")}},
    {" qwen35 ", .patterns = {CONTRACTIONS
                              "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES}},
    {" tekken pixtral ", {CASED_WORDS("", "\\p{N}")}, true, .adds_bos = true},
    {" gpt-4o llama4 minimax-m2 ", .patterns = {CASED_WORDS(CONTRACTIONS "?", "\\p{N}{1,3}")}},
    {" deepseek-v3 joyai-llm ",
     .patterns =
         {"\\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
          "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
          "| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES}},
    {" kimi-k2 ", {KIMI_PATTERN}, .ignore_merges = true},
    {" smollm ", .patterns = {"\\p{N}", GPT2_WORDS}},
    {" gpt-2 phi-2 ", .patterns = {GPT2_WORDS}},
};

/* A file has the id of only one or two, and llama.cpp knows the others by name too. */
static const char *const STOP_TOKENS[] = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|return|>", "<eos>"};

struct described_tokenizer {
    const struct gguf_metadata *metadata;
    struct vocabulary vocabulary;
    json_t *root; /* all but the vocabulary and merges, which go straight into `text` */
    struct buffer *text;
};

static json_t *value_of(const struct described_tokenizer *d, const char *key)
{
    char whole[64];
    snprintf(whole, sizeof whole, "tokenizer.ggml.%s", key);
    return json_member(d->metadata->values, whole);
}

static bool flag_of(const struct described_tokenizer *d, const char *key, bool usual)
{
    return value_of(d, key) ? json_is_true(value_of(d, key)) : usual;
}

/* The text of the token whose id is under a key, or NULL. */
static json_t *token_named(const struct described_tokenizer *d, const char *key)
{
    const json_t *id = value_of(d, key);
    struct span token = vocabulary_token(&d->vocabulary, json_is_integer(id) ? json_integer_value(id) : -1);
    return token.size ? json_of_bytes(token.data, token.size) : NULL;
}

static bool write_text(struct buffer *text, const char *before, struct span span)
{
    json_t *string = json_of_bytes(span.data, span.size);
    bool ok = buffer_append_text(text, before) && json_append(text, string);
    json_decref(string);
    return ok;
}

static bool is_stop(struct span token)
{
    for (size_t i = 0; i < COUNT_OF(STOP_TOKENS); i++)
        if (span_equals(token, (struct span){STOP_TOKENS[i], strlen(STOP_TOKENS[i])}))
            return true;
    return false;
}

/* Ids that only pad the embedding get no token, and nor does a second one with the same text. */
static bool write_vocabulary(struct described_tokenizer *d, json_t *stops)
{
    struct gguf_list tokens = d->metadata->tokens, types = d->metadata->token_types;
    json_t *added = json_member(d->root, "added_tokens");
    bool ok = buffer_append_text(d->text, "\"vocab\":{");
    for (json_int_t id = 0; ok && id < (json_int_t)d->metadata->tokens.count; id++) {
        struct span token = gguf_take_text(&tokens);
        double type = gguf_take_number(&types);
        if (type == UNUSED_TOKEN || token.size == 0 || vocabulary_find(&d->vocabulary, token) >= 0)
            continue;
        ok = write_text(d->text, d->vocabulary.count ? "," : "", token) &&
             buffer_print(d->text, ":%lld", id) && vocabulary_add(&d->vocabulary, token, id);
        if (ok && type >= UNKNOWN_TOKEN && type <= USER_DEFINED_TOKEN)
            ok = list_add(added, json_pack("{s:o, s:b}", "content", json_of_bytes(token.data, token.size),
                                           "special", type != USER_DEFINED_TOKEN));
        if (ok && type == CONTROL_TOKEN && is_stop(token))
            ok = list_add(stops, json_integer(id));
    }
    return ok && buffer_append_text(d->text, "},\"merges\":[");
}

/* Leaves out one that could never apply, as converters of tiktoken's files write some. */
static bool write_merge(struct described_tokenizer *d, struct span left, struct span right)
{
    if (vocabulary_find(&d->vocabulary, left) < 0 || vocabulary_find(&d->vocabulary, right) < 0)
        return true;
    return write_text(d->text, d->text->data[d->text->size - 1] == '[' ? "[" : ",[", left) &&
           write_text(d->text, ",", right) && buffer_append_text(d->text, "]");
}

static bool write_listed_merges(struct described_tokenizer *d)
{
    bool ok = true;
    for (struct gguf_list merges = d->metadata->merges; ok && merges.count;) {
        struct span merge = gguf_take_text(&merges);
        const char *space = merge.size > 1 ? memchr(merge.data + 1, ' ', merge.size - 1) : NULL;
        if (!space)
            return failure("a merge is not two tokens with a space between them");
        ok = write_merge(d, (struct span){merge.data, space - merge.data},
                         (struct span){space + 1, merge.data + merge.size - space - 1});
    }
    return ok;
}

struct ranked_piece {
    double score;
    size_t id;
};

static int compare_scores(const void *first, const void *second)
{
    const struct ranked_piece *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->id > b->id) - (a->id < b->id);
}

/* SentencePiece joins the neighbours that make the token with the best score, however that is cut in two. */
static bool write_scored_merges(struct described_tokenizer *d)
{
    struct gguf_list scores = d->metadata->scores;
    size_t count = d->vocabulary.size;
    struct ranked_piece *order = allocate(count + 1, sizeof *order);
    bool ok = order;
    for (size_t id = 0; ok && id < count; id++) {
        double score = gguf_take_number(&scores);
        order[id] = (struct ranked_piece){score == score ? score : 0, id};
    }
    if (ok)
        qsort(order, count, sizeof *order, compare_scores);
    for (size_t i = 0; ok && i < count; i++) {
        struct span token = vocabulary_token(&d->vocabulary, (int64_t)order[i].id);
        for (size_t cut = 1; ok && cut < token.size; cut++)
            ok = write_merge(d, (struct span){token.data, cut},
                             (struct span){token.data + cut, token.size - cut});
    }
    free(order);
    return ok;
}

static const struct pre_tokenizer *find_pre_tokenizer(const struct described_tokenizer *d)
{
    const char *name = json_string_value(value_of(d, "pre"));
    char word[96];
    snprintf(word, sizeof word, " %.80s ", name ? name : "(none)");
    for (size_t i = 0; i < COUNT_OF(PRE_TOKENIZERS); i++)
        if (strstr(PRE_TOKENIZERS[i].names, word))
            return &PRE_TOKENIZERS[i];
    error_set("the pre-tokenizer%sis not supported", word);
    return NULL;
}

static json_t *byte_level_stages(const struct pre_tokenizer *pre)
{
    json_t *stages = json_new_array();
    for (size_t i = 0; i < COUNT_OF(pre->patterns) && pre->patterns[i]; i++)
        list_add(stages, json_pack("{s:s, s:{s:s}, s:s, s:b}", "type", "Split", "pattern", "Regex",
                                   pre->patterns[i], "behavior", "Isolated", "invert", false));
    list_add(stages, json_pack("{s:s, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", false, "use_regex",
                               false));
    return json_pack("{s:{s:s, s:o}, s:{s:s}}", "pre_tokenizer", "type", "Sequence", "pretokenizers", stages,
                     "decoder", "type", "ByteLevel");
}

static json_t *replacement(const char *from, const char *to)
{
    return json_pack("{s:s, s:{s:s}, s:s}", "type", "Replace", "pattern", "String", from, "content", to);
}

static json_t *sentencepiece_stages(bool prefixes)
{
    static const char space[] = "\u2581";
    json_t *prefix = prefixes ? json_pack("{s:s, s:s}", "type", "Prepend", "prepend", space) : NULL;
    json_t *strip =
        prefixes ? json_pack("{s:s, s:s, s:i, s:i}", "type", "Strip", "content", " ", "start", 1, "stop", 0)
                 : NULL;
    return json_pack("{s:{s:s, s:[o*, o]}, s:{s:s, s:[o, {s:s}, {s:s}, o*]}}", "normalizer", "type",
                     "Sequence", "normalizers", prefix, replacement(" ", space), "decoder", "type",
                     "Sequence", "decoders", replacement(space, " "), "type", "ByteFallback", "type", "Fuse",
                     strip);
}

/* A token before or after every text. */
static void add_to_template(const struct described_tokenizer *d, const char *key, json_t *processor)
{
    json_t *token = token_named(d, key);
    if (token) {
        list_add(json_member(processor, "single"), json_pack("{s:{s:s}}", "SpecialToken", "id", key));
        field_set(json_member(processor, "special_tokens"), key,
                  json_pack("{s:[O]}", "ids", value_of(d, key)));
    }
    json_decref(token);
}

static json_t *post_processor(const struct described_tokenizer *d, bool adds_bos)
{
    json_t *processor =
        json_pack("{s:s, s:[], s:{}}", "type", "TemplateProcessing", "single", "special_tokens");
    if (flag_of(d, "add_bos_token", adds_bos))
        add_to_template(d, "bos_token_id", processor);
    list_add(json_member(processor, "single"), json_pack("{s:{s:s}}", "Sequence", "id", "A"));
    if (flag_of(d, "add_eos_token", false))
        add_to_template(d, "eos_token_id", processor);
    return processor;
}

static void describe_special_tokens(const struct described_tokenizer *d, json_t *config, json_t *stops)
{
    static const char *const endings[] = {"eos_token_id", "eot_token_id", "eom_token_id"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (json_is_integer(value_of(d, endings[i])))
            json_array_append(stops, value_of(d, endings[i]));
    const json_t *values = d->metadata->values;
    json_object_update_new(
        config,
        json_pack("{s:o*, s:o*, s:o*, s:o*, s:{s:O*, s:O*}, s:{}}", "bos_token",
                  token_named(d, "bos_token_id"), "eos_token", token_named(d, "eos_token_id"), "unk_token",
                  token_named(d, "unknown_token_id"), "pad_token", token_named(d, "padding_token_id"),
                  "chat_template", "default", json_member(values, "tokenizer.chat_template"), "tool_use",
                  json_member(values, "tokenizer.chat_template.tool_use"), "added_tokens_decoder"));
}

static bool describe(struct described_tokenizer *d, json_t *config, json_t *stops)
{
    const char *kind = json_string_value(value_of(d, "model"));
    bool scored = kind && strcmp(kind, "llama") == 0, bytes = kind && strcmp(kind, "gpt2") == 0;
    if (!scored && !bytes && !(kind && strcmp(kind, "gemma4") == 0))
        return failure("the tokenizer model %.80s is not supported, only gpt2, llama and gemma4",
                       kind ? kind : "(none)");
    const struct pre_tokenizer *pre = bytes ? find_pre_tokenizer(d) : NULL;
    if (bytes && !pre)
        return false;
    d->root = pre ? byte_level_stages(pre) : sentencepiece_stages(flag_of(d, "add_space_prefix", scored));
    field_set(d->root, "added_tokens", json_new_array());
    bool ok = buffer_print(d->text, "{\"model\":{\"type\":\"BPE\",\"%s\":true,",
                           !pre                 ? "byte_fallback"
                           : pre->ignore_merges ? "ignore_merges"
                                                : "fuse_unk") &&
              write_vocabulary(d, stops) && (scored ? write_scored_merges : write_listed_merges)(d) &&
              buffer_append_text(d->text, "]}");
    field_set(d->root, "post_processor", post_processor(d, !pre || pre->adds_bos));
    describe_special_tokens(d, config, stops);
    size_t rest = d->text->size;
    ok = ok && json_append(d->text, d->root);
    if (ok)
        d->text->data[rest] = ','; /* its members follow the model */
    return ok;
}

bool gguf_describe_tokenizer(const struct gguf_metadata *metadata, struct buffer *text, json_t *config,
                             json_t *stops)
{
    struct described_tokenizer d = {metadata, .text = text};
    bool ok = describe(&d, config, stops) || failure_within("%s", metadata->path);
    vocabulary_free(&d.vocabulary);
    json_decref(d.root);
    return ok;
}
