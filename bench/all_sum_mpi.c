/* Open MPI's side of collectives.py: times MPI_Allreduce as `yoke benchmark --comm` times an all-reduce. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 4096, BATCHES = 8, REPEATS = 2000 };

int main(int argc, char **argv)
{
    static float in[COUNT], out[COUNT];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < COUNT; i++)
        in[i] = (float)(i % 1000);
    /* The first batch is the warm-up. */
    for (int batch = 0; batch < BATCHES; batch++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < REPEATS; i++)
            MPI_Allreduce(in, out, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0 && batch > 0)
            printf("%s%f%s", batch == 1 ? "[" : ", ", (MPI_Wtime() - start) / REPEATS * 1e6,
                   batch == BATCHES - 1 ? "]\n" : "");
    }
    MPI_Finalize();
    return 0;
}
