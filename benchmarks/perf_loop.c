/* perf_loop ITERS BYTES...: the peer of perf_speed.py. Prints the microseconds of a float all_reduce at each size. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* In huge pages and 512 bytes into one, as rankproof's buffers are: either changes MPICH's time by a third or more. */
static float *allocate(long bytes) {
    long huge = 2 << 20, length = (bytes / huge + 2) * huge;
    char *start = aligned_alloc(huge, length);
#ifdef MADV_HUGEPAGE
    madvise(start, length, MADV_HUGEPAGE);
#endif
    float *buffer = (float *)(start + 512);
    for (long at = 0; at < bytes / 4; at++) buffer[at] = 1;
    return buffer;
}

int main(int argc, char **argv) {
    int provided, rank, ranks, iters = atoi(argv[1]);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided); /* As mpi4py asks. */
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int word = 2; word < argc; word++) {
        long bytes = atol(argv[word]);
        float *source = allocate(bytes), *target = allocate(bytes);
        for (int call = 0; call < 2; call++) MPI_Allreduce(source, target, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
        double started = MPI_Wtime();
        for (int call = 0; call < iters; call++)
            MPI_Allreduce(source, target, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        double seconds = (MPI_Wtime() - started) / iters;
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (!rank) printf("%f\n", seconds / ranks * 1e6);
        free((char *)source - 512);
        free((char *)target - 512);
    }
    return MPI_Finalize();
}
