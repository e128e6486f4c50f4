#include "comm/mpi/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/mpi.h"

static const char *const LIBRARIES[] = {SYSTEM_MPI_LIBRARIES};

struct mpi mpi;

/* Open MPI's plugins look for its symbols among the global ones. */
static void *open_library(void)
{
    const char *chosen = getenv(MPI_LIBRARY_VARIABLE);
    void *library = chosen ? dlopen(chosen, RTLD_NOW | RTLD_GLOBAL) : NULL;
    for (size_t i = 0; !chosen && !library && i < COUNT_OF(LIBRARIES); i++)
        library = dlopen(LIBRARIES[i], RTLD_NOW | RTLD_GLOBAL);
    if (!library)
        error_set("%s; install Open MPI, or give its library's path in " MPI_LIBRARY_VARIABLE, dlerror());
    return library;
}

bool mpi_load(void)
{
#define FUNCTION(name) "MPI_" #name, &mpi.name
    static const struct {
        const char *name;
        void *place;
    } symbols[] = {
        {"ompi_mpi_comm_world", &mpi.world},
        {"ompi_mpi_byte", &mpi.byte},
        {"ompi_mpi_errors_return", &mpi.errors_return},
        {FUNCTION(Initialized)},
        {FUNCTION(Init_thread)},
        {FUNCTION(Query_thread)},
        {FUNCTION(Finalize)},
        {FUNCTION(Error_string)},
        {FUNCTION(Get_processor_name)},
        {FUNCTION(Comm_idup)},
        {FUNCTION(Comm_set_errhandler)},
        {FUNCTION(Comm_rank)},
        {FUNCTION(Comm_size)},
        {FUNCTION(Iallgather)},
        {FUNCTION(Isend)},
        {FUNCTION(Irecv)},
        {FUNCTION(Iprobe)},
        {FUNCTION(Get_count)},
        {FUNCTION(Test)},
    };
    void *library = open_library();
    for (size_t i = 0; library && i < COUNT_OF(symbols); i++) {
        /* A program that is linked with Open MPI has its own copies of the objects, and those count. */
        void *address = dlsym(RTLD_DEFAULT, symbols[i].name);
        if (!address)
            return failure("the MPI library is not Open MPI 4 or 5: it has no %s", symbols[i].name);
        memcpy(symbols[i].place, &address, sizeof address);
    }
    return library;
}

bool mpi_succeeded(int result)
{
    if (result == MPI_SUCCESS)
        return true;
    char text[512] = "";
    mpi.Error_string(result, text, &(int){0});
    return failure("%s", text);
}
