/* A compiler whose cubin is the kernel's text, so that the driver's stand-in can run it. */
#include "device/shim/shim.h"

#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

struct _nvrtcProgram { /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
    char *source, *cubin;
    const char *log;
};

static const int ARCHITECTURES[] = {75, 80, 86, 89, 90, 100, 120, 121};

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    *major = CUDA_VERSION / 1000;
    *minor = 99;
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result)
{
    return result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR unknown";
}

nvrtcResult nvrtcGetNumSupportedArchs(int *numArchs)
{
    *numArchs = COUNT_OF(ARCHITECTURES);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *supportedArchs)
{
    memcpy(supportedArchs, ARCHITECTURES, sizeof ARCHITECTURES);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name, int numHeaders,
                               const char *const *headers, const char *const *includeNames)
{
    RULE(name && !numHeaders && !headers && !includeNames, "the stand-in takes no headers");
    *prog = allocate(1, sizeof **prog);
    return *prog && ((*prog)->source = format_text("%s", src)) ? NVRTC_SUCCESS : NVRTC_ERROR_OUT_OF_MEMORY;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog)
{
    free((*prog)->source);
    free((*prog)->cubin);
    free(*prog);
    *prog = NULL;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options)
{
    char architecture[16], name[64];
    char *text = strstr(prog->source, "#line 1");
    RULE(numOptions > 0 && sscanf(options[0], "--gpu-architecture=%15s", architecture) == 1 && text &&
             sscanf(text, "#line 1 \"%63[^\"]", name) == 1,
         "a cubin needs an architecture");
    record_event("compile");
    const char *refused = getenv("CUDA_SHIM_REFUSE");
    char *sum = setting("CUDA_SHIM_MISCOMPILE", 0) ? strstr(text, "+= partial_sums") : NULL;
    prog->log = refused && strcmp(refused, name) == 0 ? "error: the stand-in refuses this kernel" : "";
    if (*prog->log)
        return NVRTC_ERROR_COMPILATION;
    if (sum)
        *sum = '-';
    prog->cubin = format_text("%s %s", architecture, text);
    return prog->cubin ? NVRTC_SUCCESS : NVRTC_ERROR_OUT_OF_MEMORY;
}

static nvrtcResult give(const char *text, size_t *size, char *bytes)
{
    RULE(text, "the program must have been compiled");
    if (size)
        *size = strlen(text) + 1;
    if (bytes)
        memcpy(bytes, text, strlen(text) + 1);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet)
{
    return give(prog->log, logSizeRet, NULL);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log)
{
    return give(prog->log, NULL, log);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet)
{
    return give(prog->cubin, cubinSizeRet, NULL);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin)
{
    return give(prog->cubin, NULL, cubin);
}
