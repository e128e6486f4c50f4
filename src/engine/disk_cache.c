#include "engine/disk_cache.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/descriptor.h"
#include "base/system.h"
#include "engine/kv/disk_io.h"
#include "engine/kv/kv_transfer.h"
#include "engine/sequences.h"
#include "worker/model_setup.h"

/* While there are requests, saving takes at most this part of the time. */
static const double SAVING_SHARE = 0.015;

/* In seconds: the longest pause for saving, unless emptying the pipeline takes longer; the wait for the
 * reader, with other work to do and without; and how long it may be silent, and is then left alone. */
static const double ROUND_SECONDS = 0.02, GLANCE_SECONDS = 0.001, NAP_SECONDS = 0.01, STALL_SECONDS = 10,
                    REST_SECONDS = 60;

enum { MOST_BUFFER_BYTES = 16 << 20 };

struct disk_cache {
    struct scheduler *scheduler;
    struct disk_io *io;
    struct kv_transfer transfer;
    size_t plans; /* the scheduler's count when that was made, or 0 */

    struct sequence *reader; /* the sequence that is being restored, or NULL */
    size_t first, next; /* its first page that sees all tokens and is not from memory, and not yet restored */
    bool overwritten;   /* its window or state is no longer that of its position */
    double heard_time, rest_until;
    uint64_t tokens_read;

    uint64_t saved_clock; /* the prefix cache's, when it last had nothing to save */
    double credit, credit_time, pause_time, drain_seconds;
};

static void hash_text(crypto_generichash_state *state, const char *text)
{
    crypto_generichash_update(state, (const uint8_t *)(text ? text : ""), text ? strlen(text) + 1 : 1);
}

/* The split is left out, so that any can use the pages. */
static bool identify(const struct worker *worker, struct page_digest *digest)
{
    const struct worker_settings *settings = worker->settings;
    const struct device_traits *traits = &device_info(worker->device)->traits;
    const uint64_t numbers[] = {worker_identity(worker), traits->kind, traits->cache_bits, traits->precise,
                                settings->random};
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof *digest);
    crypto_generichash_update(&state, (const uint8_t *)numbers, sizeof numbers);
    const char *const texts[] = {settings->quantize, settings->exceptions, settings->speculation.draft_model};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        hash_text(&state, texts[i]);
    crypto_generichash_final(&state, digest->bytes, sizeof *digest);
    return true;
}

struct disk_cache *disk_cache_open(struct scheduler *scheduler, uint64_t limit)
{
    const struct worker *worker = &executor_leader(scheduler->executor)->worker;
    struct disk_store store = {.limit = limit};
    struct disk_cache *self = allocate(1, sizeof *self);
    if (self && identify(worker, &store.model) && (store.folder = disk_store_folder()) &&
        (self->io = disk_io_start(store, smaller(worker->request_bytes / 16, MOST_BUFFER_BYTES)))) {
        self->scheduler = scheduler;
        return self;
    }
    free(self);
    return NULL;
}

void disk_cache_close(struct disk_cache *self)
{
    if (!self)
        return;
    disk_io_stop(self->io);
    kv_transfer_free(&self->transfer);
    free(self);
}

uint64_t disk_cache_tokens_read(const struct disk_cache *self)
{
    return self ? self->tokens_read : 0;
}

static bool open_transfer(struct disk_cache *self)
{
    if (self->plans != self->scheduler->plans) {
        kv_transfer_free(&self->transfer);
        self->plans = kv_transfer_create(&self->transfer, self->scheduler) ? self->scheduler->plans : 0;
    }
    return self->plans && kv_transfer_open(&self->transfer);
}

static struct disk_user user_of(const struct disk_cache *self)
{
    const struct executor_info *info = self->scheduler->info;
    return (struct disk_user){plan_rounding(&info->plan), info->degraded};
}

static struct page_digest *digests_of(struct sequence *sequence, size_t pages)
{
    struct page_digest *digests = allocate(pages, sizeof *digests);
    if (digests)
        prefix_digests(cached_of(sequence, pages * PAGE_TOKENS), pages, digests);
    return digests;
}

static void act_on_prefix(struct disk_cache *self, struct sequence *sequence, size_t pages, bool removes)
{
    struct disk_item *item =
        pages && (removes || disk_io_can_write(self->io)) ? allocate(1, sizeof *item) : NULL;
    if (!item)
        return;
    item->key.user = user_of(self);
    item->action = removes ? DISK_REMOVE : DISK_TOUCH;
    item->digests = digests_of(sequence, pages);
    item->count = item->digests ? pages : 0;
    disk_io_write(self->io, item);
}

void disk_cache_forget(struct disk_cache *self, struct sequence *sequence)
{
    act_on_prefix(self, sequence, sequence->tokens.count / PAGE_TOKENS, true);
}

/* A sequence that memory serves as well does not wait for its turn. */
static void consider(struct disk_cache *self, struct sequence *sequence)
{
    size_t pages = sequence->first_wanted / PAGE_TOKENS;
    bool searches = has_prefix_cache(self->scheduler) && clock_now() >= self->rest_until &&
                    sequence_resume(self->scheduler, sequence) && sequence->sent % PAGE_TOKENS == 0 &&
                    sequence->sent / PAGE_TOKENS < pages;
    if (searches && self->reader)
        return;
    act_on_prefix(self, sequence, pages, false);
    struct page_digest *digests = searches ? digests_of(sequence, pages) : NULL;
    sequence->disk_stage = digests ? DISK_READING : DISK_DONE;
    if (!digests)
        return;
    self->reader = sequence;
    self->first = self->next = sequence->sent / PAGE_TOKENS;
    self->overwritten = false;
    self->heard_time = clock_now();
    disk_io_search(self->io, digests, self->first, pages, self->scheduler->info->cache_spec, user_of(self));
}

/* Gives the reader the page for an item. */
static bool place_item(struct disk_cache *self, const struct disk_key *key, size_t end,
                       struct pool_page *page)
{
    struct scheduler *scheduler = self->scheduler;
    struct sequence *sequence = self->reader;
    *page = (struct pool_page){key->pool, key->index, (uint32_t)(sequence - scheduler->sequences)};
    self->overwritten |= key->pool != CACHE_GROUP_FULL;
    if (key->pool == POOL_SLOTS)
        return true;
    struct page_list *list = &sequence->lists[key->pool];
    struct block_pool *pool = &scheduler->pools[key->pool];
    size_t start = key->pool == CACHE_GROUP_FULL
                       ? 0
                       : window_start(end * PAGE_TOKENS, scheduler->info->cache_spec.window);
    if (key->pool == CACHE_GROUP_FULL)
        prefix_cache_spare(&scheduler->prefix_cache, 1);
    else if (key->index == start / PAGE_TOKENS)
        pages_drop(pool, list);
    if (!pages_cover(pool, list, start, (key->index + 1) * PAGE_TOKENS))
        return false;
    page->number = list->pages[key->index - list->first];
    return true;
}

static bool restore_items(struct disk_cache *self, const struct disk_progress *progress)
{
    bool ok = open_transfer(self);
    for (size_t i = 0; ok && i < progress->items; i++) {
        struct disk_item *item = disk_io_take(self->io);
        struct pool_page page;
        ok = place_item(self, &item->key, progress->end, &page) &&
             kv_transfer_page_bytes(&self->transfer, page) == item->records.size &&
             kv_transfer_page(&self->transfer, page, item->records.data, true);
        self->next += ok && page.pool == CACHE_GROUP_FULL;
        disk_item_free(item);
    }
    self->heard_time = clock_now();
    return kv_transfer_close(&self->transfer, ok);
}

/* After a failure, a sequence without a window or state can still use the pages so far. */
static void end_reading(struct disk_cache *self, size_t end, bool whole)
{
    struct scheduler *scheduler = self->scheduler;
    struct sequence *sequence = self->reader;
    const struct cache_spec *cache_spec = &scheduler->info->cache_spec;
    end = whole ? end : cache_spec->window || cache_spec->recurrent ? 0 : self->next;
    if (end > self->first) {
        self->tokens_read += (end - self->first) * PAGE_TOKENS;
        sequence_skip_to(scheduler, sequence, end * PAGE_TOKENS, 0);
        prefix_cache_add(&scheduler->prefix_cache, cached_of(sequence, sequence->sent),
                         &(struct page_table){0}, false);
        prefix_cache_mark_saved(&scheduler->prefix_cache, cached_of(sequence, sequence->sent), self->first);
    } else if (self->overwritten || self->next > self->first) {
        sequence_forget_cache(scheduler, sequence);
    }
    sequence->disk_stage = DISK_DONE;
    self->reader = NULL;
    disk_io_cancel(self->io);
}

static bool has_other_work(const struct scheduler *scheduler)
{
    for (const struct sequence *sequence = scheduler->sequences;
         sequence < scheduler->sequences + scheduler->sequence_count; sequence++)
        if (waiting_in(sequence) && sequence->disk_stage == DISK_DONE)
            return true;
    return scheduler->in_flight;
}

/* Returns whether the reader is done. */
static bool advance_reading(struct disk_cache *self)
{
    struct scheduler *scheduler = self->scheduler;
    bool is_new = clock_now() < self->heard_time + GLANCE_SECONDS && self->next == self->first;
    double wait = !has_other_work(scheduler) ? NAP_SECONDS : is_new ? GLANCE_SECONDS : 0;
    struct disk_progress progress = disk_io_await(self->io, clock_now() + wait);
    bool stalled = !progress.items && !progress.over && clock_now() > self->heard_time + STALL_SECONDS;
    bool due = progress.items && (progress.ready || progress.over || clock_now() > self->heard_time + 1);
    if ((scheduler->paused = due && scheduler->in_flight))
        return false;
    bool ok = !stalled && (!due || restore_items(self, &progress));
    if (stalled)
        self->rest_until = clock_now() + REST_SECONDS;
    if (scheduler->broken || (ok && !progress.over))
        return false;
    end_reading(self, progress.end, ok && !progress.failed);
    return true;
}

static void tend_reading(struct disk_cache *self)
{
    struct scheduler *scheduler = self->scheduler;
    if (self->reader && self->reader->disk_stage != DISK_READING) { /* it was released or rewound */
        self->reader = NULL;
        disk_io_cancel(self->io);
    }
    do {
        for (size_t i = 0; i < scheduler->sequence_count; i++)
            if (scheduler->sequences[i].disk_stage == DISK_UNASKED && waiting_in(&scheduler->sequences[i]))
                consider(self, &scheduler->sequences[i]);
    } while (self->reader && advance_reading(self));
}

static bool has_unsaved(struct disk_cache *self)
{
    struct prefix_cache *prefix_cache = &self->scheduler->prefix_cache;
    if (self->saved_clock == prefix_cache->clock && self->plans == self->scheduler->plans)
        return false;
    bool has = prefix_cache_take_unsaved(prefix_cache, &(struct unsaved_page){0}, 1, true);
    self->saved_clock = has ? 0 : prefix_cache->clock;
    return has;
}

bool disk_cache_has_work(struct disk_cache *self)
{
    return self && !self->scheduler->broken && has_unsaved(self);
}

static bool save_page(struct disk_cache *self, const struct unsaved_page *unsaved)
{
    struct disk_item *item = allocate(1, sizeof *item);
    if (item && buffer_extend(&item->records, kv_transfer_page_bytes(&self->transfer, unsaved->page)) &&
        kv_transfer_page(&self->transfer, unsaved->page, item->records.data, false)) {
        item->key =
            (struct disk_key){unsaved->digest, unsaved->page.pool, unsaved->page.index, user_of(self)};
        disk_io_write(self->io, item);
        return true;
    }
    disk_item_free(item);
    return false;
}

/* A page that cannot be copied counts as saved, so that it is not tried for ever. */
static void save_pages(struct disk_cache *self, double deadline)
{
    struct unsaved_page unsaved;
    bool ok = open_transfer(self);
    do {
        if (!prefix_cache_take_unsaved(&self->scheduler->prefix_cache, &unsaved, 1, false))
            break;
        ok = ok && save_page(self, &unsaved);
    } while (ok && clock_now() < deadline && disk_io_can_write(self->io));
    kv_transfer_close(&self->transfer, ok);
}

/* Emptying the pipeline counts as saving, and is not worth it for a shorter round. */
static void tend_saving(struct disk_cache *self)
{
    struct scheduler *scheduler = self->scheduler;
    double now = clock_now(), round = fmax(ROUND_SECONDS, self->drain_seconds);
    bool idle = !scheduler_busy(scheduler);
    self->credit = fmin(self->credit + (now - self->credit_time) * SAVING_SHARE, round + self->drain_seconds);
    self->credit_time = now;
    if (!(idle || self->pause_time || self->credit >= 2 * self->drain_seconds) || !has_unsaved(self)) {
        self->pause_time = 0;
        return;
    }
    if (!disk_io_can_write(self->io)) {
        self->pause_time = 0;
        descriptors_wait(NULL, 0, idle ? now + GLANCE_SECONDS : now);
        return;
    }
    if ((scheduler->paused = scheduler->in_flight)) {
        self->pause_time = self->pause_time ? self->pause_time : now;
        return;
    }
    self->drain_seconds = self->pause_time ? now - self->pause_time : 0;
    self->pause_time = 0;
    save_pages(self, now + (idle ? ROUND_SECONDS : self->credit - self->drain_seconds));
    self->credit -= idle ? 0 : clock_now() - now + self->drain_seconds;
}

bool disk_cache_tend(struct disk_cache *self)
{
    struct scheduler *scheduler = self->scheduler;
    scheduler->paused = false;
    tend_reading(self);
    if (!scheduler->broken && !scheduler->paused)
        tend_saving(self);
    return !scheduler->broken;
}
