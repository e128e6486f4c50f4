/* What a rank computes in training, and the memory that this takes. */
#include "graph/gradient.h"
#include "train/trainer.h"

bool section_make(struct train_graph *section, const struct trainer *trainer, size_t first, size_t end)
{
    const struct model *model = trainer->worker.model;
    const struct parameter *parameters = trainer_parameters(trainer);
    size_t lowest = parameters ? parameters->layer : model->decoder.layers;
    *section =
        (struct train_graph){first, end, end > lowest, first > lowest, .ends = end == model->decoder.layers};
    for (const struct parameter *parameter = parameters; parameter; parameter = parameter->next)
        section->parameters +=
            parameter->layer >= first && parameter->layer < end ? parameter_items(parameter) : 0;
    struct subgraph *forward = section->forward.parts;
    struct differentiation layers = {section->passes_back, false, model->states + first,
                                     trainer->settings->recomputes ? end - first + 1 : 0};
    return subgraph_trace(&forward[PART_LAYERS], first ? model->states[first] : NULL, model->states[end]) &&
           (section->graphs[PART_LAYERS] = graph_create()) &&
           gradient_trace(section->graphs[PART_LAYERS], &forward[PART_LAYERS], &layers, &section->layers) &&
           (!section->ends ||
            (subgraph_trace(&forward[PART_HEAD], model->states[end], model->logits) &&
             (section->graphs[PART_HEAD] = graph_create()) &&
             gradient_trace(section->graphs[PART_HEAD], &forward[PART_HEAD],
                            &(struct differentiation){.of_input = true, .probabilities = true},
                            &section->head)));
}

void section_free(struct train_graph *section)
{
    rank_shard_free(&section->forward);
    subgraph_free(&section->layers);
    subgraph_free(&section->head);
    for (size_t i = 0; i < COUNT_OF(section->graphs); i++)
        graph_free(section->graphs[i]);
    *section = (struct train_graph){0};
}

size_t section_passes(const struct train_graph *section, const struct trainer *trainer, size_t later_stages)
{
    return section->learns ? smaller(later_stages + 1, trainer->settings->batch) : 1;
}

bool section_bytes(const struct train_graph *section, const struct trainer *trainer, size_t later_stages,
                   size_t threads, size_t *bytes)
{
    const struct model *model = trainer->worker.model;
    struct device_traits traits = device_info(trainer->worker.device)->traits;
    struct footprint held, held_head, layers, head = {0};
    traits.threads = threads;
    if (!rank_shard_footprint(&section->forward, &traits, 1, &held, &held_head) ||
        !device_footprint(&traits, &section->layers, trainer->capacity.rows, &layers) ||
        (section->ends && !device_footprint(&traits, &section->head, LOSS_ROWS, &head)))
        return false;
    *bytes = subgraphs_cost(section->forward.parts, PARTS).weight_bytes + held.padding + held_head.padding +
             section_passes(section, trainer, later_stages) * layers.scratch + head.scratch +
             cache_bytes(&layers, &trainer->capacity) + section->graphs[PART_LAYERS]->arena.size +
             optimizer_states(&trainer->optimizer) * section->parameters * sizeof(float) +
             plan_overhead(&(struct plan){.width = 1}, model, section->first);
    for (size_t kind = 0; kind < DATA_KINDS; kind++)
        *bytes += trainer->data[kind].tokens.count * sizeof(int32_t);
    return true;
}
