/* Answers several questions in one batch, through the request API:
 *
 *     cc batch.c $(pkg-config --cflags --libs yoke) -o batch
 *     ./batch HuggingFaceTB/SmolLM2-135M-Instruct '{"messages": [{"role": "user", "content": "Hi"}]}' ...
 *     yoke launch --hosts mini,studio -- ./batch ...
 *
 * Each argument after the model is the body of a chat request.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <yoke/engine.h>

enum { MOST_REQUESTS = 64 };

/* The others go on while this one is read. */
static bool print_answer(yoke_request *request)
{
    for (;;) {
        const yoke_event *event = yoke_poll(request, INFINITY);
        if (event->kind == YOKE_EVENT_TEXT)
            fwrite(event->text, 1, event->text_size, stdout);
        if (event->kind == YOKE_EVENT_TOOL_CALL)
            printf("%s(%s)", event->name, event->text);
        if (event->kind == YOKE_EVENT_FINISH)
            printf("\n[%s after %zu tokens]\n", event->finish_reason, event->completion_tokens);
        if (event->kind == YOKE_EVENT_ERROR)
            fprintf(stderr, "batch: %s\n", event->text);
        if (event->kind == YOKE_EVENT_DONE || event->kind == YOKE_EVENT_ERROR)
            return event->kind == YOKE_EVENT_DONE;
    }
}

static bool answer_all(yoke_engine *engine, char **bodies, int count)
{
    yoke_request *requests[MOST_REQUESTS];
    for (int i = 0; i < count; i++)
        if (!(requests[i] = yoke_submit(engine, YOKE_CHAT, bodies[i], strlen(bodies[i]))))
            fprintf(stderr, "batch: request %d: %s\n", i + 1, yoke_error());
    bool ok = true;
    for (int i = 0; i < count; i++) {
        ok &= requests[i] && print_answer(requests[i]);
        yoke_request_free(requests[i]);
    }
    return ok;
}

int main(int argc, char **argv)
{
    if (argc < 3 || argc > 2 + MOST_REQUESTS) {
        fprintf(stderr, "usage: batch MODEL REQUEST...\n");
        return 2;
    }
    yoke_load_settings model;
    yoke_load_defaults(&model, sizeof model);
    model.model = argv[1];
    yoke_engine_settings settings;
    yoke_engine_defaults(&settings, sizeof settings);

    yoke_engine *engine = yoke_engine_open(&model, &settings);
    bool leads = engine && yoke_engine_rank(engine) == 0;
    bool ok = leads ? answer_all(engine, argv + 2, argc - 2) : engine && yoke_engine_follow(engine);
    if (!ok && !leads)
        fprintf(stderr, "batch: %s\n", yoke_error());
    yoke_engine_close(engine);
    return !ok;
}
