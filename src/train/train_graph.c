/* What a rank computes in training, and the memory that this takes. */
#include "graph/gradient.h"
#include "train/trainer.h"

bool train_graph_make(struct train_graph *stage_graph, const struct trainer *trainer, size_t first,
                      size_t end)
{
    const struct model *model = trainer->worker.model;
    const struct parameter *parameters = trainer_parameters(trainer);
    size_t lowest = parameters ? parameters->layer : model->decoder.layers;
    *stage_graph =
        (struct train_graph){first, end, end > lowest, first > lowest, .ends = end == model->decoder.layers};
    for (const struct parameter *parameter = parameters; parameter; parameter = parameter->next)
        stage_graph->parameters +=
            parameter->layer >= first && parameter->layer < end ? parameter_items(parameter) : 0;
    struct subgraph *forward = stage_graph->forward.parts;
    struct differentiation layers = {stage_graph->sends_gradient, false, model->states + first,
                                     trainer->settings->recomputes ? end - first + 1 : 0};
    if (!boundary_cut(&stage_graph->forward.layers, model->states, model->decoder.layers, first, end,
                      first == 0))
        return false;
    if (stage_graph->forward.layers.graph && end - first < model->decoder.layers)
        return failure(
            "this model cannot be trained on a pipeline: its layers share more than hidden states");
    return subgraph_trace(&forward[PART_LAYERS], first ? model->states[first] : NULL, model->states[end]) &&
           (stage_graph->graphs[PART_LAYERS] = graph_create()) &&
           gradient_trace(stage_graph->graphs[PART_LAYERS], &forward[PART_LAYERS], &layers,
                          &stage_graph->layers) &&
           (!stage_graph->ends ||
            (subgraph_trace(&forward[PART_HEAD], model->states[end], model->logits) &&
             (stage_graph->graphs[PART_HEAD] = graph_create()) &&
             gradient_trace(stage_graph->graphs[PART_HEAD], &forward[PART_HEAD],
                            &(struct differentiation){.of_input = true, .probabilities = true},
                            &stage_graph->head)));
}

void train_graph_free(struct train_graph *stage_graph)
{
    rank_shard_free(&stage_graph->forward);
    subgraph_free(&stage_graph->layers);
    subgraph_free(&stage_graph->head);
    for (size_t i = 0; i < COUNT_OF(stage_graph->graphs); i++)
        graph_free(stage_graph->graphs[i]);
    *stage_graph = (struct train_graph){0};
}

size_t train_graph_microbatches(const struct train_graph *stage_graph, const struct trainer *trainer,
                                size_t later_stages)
{
    return stage_graph->learns ? smaller(later_stages + 1, trainer->settings->batch) : 1;
}

bool train_graph_bytes(const struct train_graph *stage_graph, const struct trainer *trainer,
                       size_t later_stages, size_t threads, size_t *bytes)
{
    const struct model *model = trainer->worker.model;
    struct device_traits traits = device_info(trainer->worker.device)->traits;
    struct footprint held, held_head, layers, head = {0};
    traits.threads = threads;
    if (!rank_shard_footprint(&stage_graph->forward, &traits, 1, &held, &held_head) ||
        !device_footprint(&traits, &stage_graph->layers, trainer->capacity.rows, &layers) ||
        (stage_graph->ends && !device_footprint(&traits, &stage_graph->head, LOSS_ROWS, &head)))
        return false;
    *bytes = subgraphs_cost(stage_graph->forward.parts, PARTS).weight_bytes + held.padding +
             held_head.padding +
             train_graph_microbatches(stage_graph, trainer, later_stages) * layers.scratch + head.scratch +
             cache_bytes(&layers, &trainer->capacity) + stage_graph->graphs[PART_LAYERS]->arena.size +
             optimizer_states(&trainer->optimizer) * stage_graph->parameters * sizeof(float) +
             plan_overhead(&(struct plan){.tp_size = 1}, model, stage_graph->first);
    for (size_t kind = 0; kind < DATA_KINDS; kind++)
        *bytes += trainer->data[kind].tokens.count * sizeof(int32_t);
    return true;
}
