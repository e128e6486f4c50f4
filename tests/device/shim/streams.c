/* Modules, launches, graphs and events. All streams are the emulator's one queue. */
#include "device/shim/shim.h"

/* The kernels' parameter, as cuda_prelude.h declares it. */
struct parameters {
    CUdeviceptr buffers[MOST_KERNEL_BUFFERS], halt;
    unsigned arguments[MOST_KERNEL_ARGUMENTS];
};

/* The stand-in's cubin is the architecture, a line with the kernel's name, and its text. */
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    RETURN_IF_FAILED(synchronize(__func__));
    char *rest;
    if (strncmp(image, "sm_", 3) != 0 ||
        strtol((const char *)image + 3, &rest, 10) != setting("CUDA_SHIM_CAPABILITY", 90))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    struct object *own = object_create(MODULE);
    sscanf(rest, "%*[^\"]\"%63[^\"]", own->name);
    own->kernel = RUNTIME->calls->compile(RUNTIME, own->name, strchr(rest, '\n') + 1);
    RULE(own->kernel, error_message());
    *module = (CUmodule)own;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    *hfunc = (CUfunction)hmod;
    return strcmp(OBJECT(hmod, MODULE)->name, name) == 0 ? context_status(__func__) : CUDA_ERROR_NOT_FOUND;
}

static CUresult destroy(const char *call, void *handle, enum object_kind kind)
{
    checked_object(call, handle, kind)->alive = false;
    return context_status(call);
}

static CUresult create(const char *call, void *handle, enum object_kind kind, unsigned long long flags)
{
    if (flags)
        break_rule(call, "the stand-in knows no flags");
    RETURN_IF_FAILED(context_status(call));
    *(struct object **)handle = object_create(kind);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    return destroy(__func__, hmod, MODULE);
}

/* Without flags, a stream and the synchronous copies wait for each other. */
CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    return create(__func__, (void *)phStream, STREAM, Flags);
}

CUresult cuStreamDestroy(CUstream hStream)
{
    return destroy(__func__, hStream, STREAM);
}

static CUresult readiness(const char *call)
{
    struct gpu_runtime *runtime = current_runtime(call);
    bool idle;
    RETURN_IF_FAILED(context_status(call));
    return runtime->calls->query(runtime, &idle) && idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamQuery(CUstream hStream)
{
    OBJECT(hStream, STREAM);
    return readiness(__func__);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
    RULE(OBJECT(stream, STREAM) && addr % 4 == 0 && value == 1 && flags == CU_STREAM_WAIT_VALUE_GEQ,
         "it waits for an aligned word");
    RETURN_IF_FAILED(context_status(__func__));
    record_event("gate");
    RUNTIME->calls->gate(RUNTIME, accessible_view(__func__, addr));
    return CUDA_SUCCESS;
}

static struct gpu_view view_at(const char *call, CUdeviceptr address)
{
    return address ? accessible_view(call, address) : (struct gpu_view){0};
}

/* The parameters are copied at once. */
static struct gpu_launch launch_of(const char *call, const CUDA_KERNEL_NODE_PARAMS *node)
{
    const struct object *module = checked_object(call, node->func, MODULE);
    if (node->blockDimY != 1 || node->blockDimZ != 1 || node->sharedMemBytes || node->extra || node->kern ||
        node->ctx || node->gridDimX > INT32_MAX)
        break_rule(call, "the launch must suit the kernel");
    const struct parameters *given = node->kernelParams[0];
    struct gpu_launch launch = {module->kernel,
                                {node->gridDimX, node->gridDimY, node->gridDimZ},
                                node->blockDimX,
                                MOST_KERNEL_BUFFERS,
                                .halt = view_at(call, given->halt)};
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
        launch.buffers[i] = view_at(call, given->buffers[i]);
    memcpy(launch.arguments, given->arguments, sizeof launch.arguments);
    if (strcmp(module->name, "signal_host") == 0 &&
        ((const struct signal_arguments *)given->arguments)->spins > 1)
        record_event("spin");
    return launch;
}

/* A graph's memory must still be there, and more of it may be by now. */
static CUresult enqueue(const char *call, CUstream stream, const struct gpu_launch *launches, size_t count)
{
    checked_object(call, stream, STREAM);
    RETURN_IF_FAILED(context_status(call));
    for (size_t i = 0; i < count; i++) {
        struct gpu_launch launch = launches[i];
        for (size_t n = 0; n < MOST_KERNEL_BUFFERS; n++)
            launch.buffers[n] = view_at(call, view_address(launch.buffers[n]));
        if (!RUNTIME->calls->launch(RUNTIME, &launch))
            break_rule(call, error_message());
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes,
                        CUstream hStream, void **kernelParams, void **extra)
{
    struct gpu_launch launch = launch_of(
        __func__, &(CUDA_KERNEL_NODE_PARAMS){f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ,
                                             sharedMemBytes, kernelParams, .extra = extra});
    return enqueue(__func__, hStream, &launch, 1);
}

CUresult cuGraphCreate(CUgraph *phGraph, unsigned flags)
{
    return create(__func__, (void *)phGraph, GRAPH, flags);
}

/* A node's handle is its graph's plus its number, from 1. Nodes that are not in a chain could run in any
 * order. */
CUresult cuGraphAddKernelNode(CUgraphNode *phGraphNode, CUgraph hGraph, const CUgraphNode *dependencies,
                              size_t numDependencies, const CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
    struct object *graph = OBJECT(hGraph, GRAPH);
    RULE(graph->count ? numDependencies == 1 && (char *)dependencies[0] == (char *)graph + graph->count
                      : numDependencies == 0,
         "a node must depend on the one before");
    RULE(reserve(&graph->launches, &graph->capacity, graph->count + 1, sizeof *graph->launches),
         "the stand-in needs memory");
    graph->launches[graph->count++] = launch_of(__func__, nodeParams);
    *phGraphNode = (CUgraphNode)((char *)graph + graph->count);
    return context_status(__func__);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
    const struct object *graph = OBJECT(hGraph, GRAPH);
    RETURN_IF_FAILED(create(__func__, (void *)phGraphExec, EXECUTABLE, flags));
    struct object *executable = OBJECT(*phGraphExec, EXECUTABLE);
    executable->launches = graph->launches;
    executable->count = graph->count;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    return destroy(__func__, hGraph, GRAPH);
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    const struct object *executable = OBJECT(hGraphExec, EXECUTABLE);
    record_event("replay");
    return enqueue(__func__, hStream, executable->launches, executable->count);
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return destroy(__func__, hGraphExec, EXECUTABLE);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    return create(__func__, (void *)phEvent, EVENT, Flags);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    static _Atomic size_t timestamps;
    struct object *event = OBJECT(hEvent, EVENT);
    OBJECT(hStream, STREAM);
    RETURN_IF_FAILED(context_status(__func__));
    event->count = event->count ? event->count : ++timestamps;
    RUNTIME->calls->timestamp(RUNTIME, event->count);
    return CUDA_SUCCESS;
}

/* yoke asks for the symbol that drivers have had since before CUDA 12.8. */
#undef cuEventElapsedTime
__attribute__((visibility("default"))) CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart,
                                                                   CUevent hEnd);

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd)
{
    size_t first = OBJECT(hStart, EVENT)->count, last = OBJECT(hEnd, EVENT)->count;
    RULE(first && last, "both events must have been recorded");
    RETURN_IF_FAILED(readiness(__func__));
    double start, end;
    RUNTIME->calls->elapsed(RUNTIME, first, &start);
    RUNTIME->calls->elapsed(RUNTIME, last, &end);
    *pMilliseconds = (float)(1e3 * (end - start));
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    return destroy(__func__, hEvent, EVENT);
}
