/* An MPI program for the tests. Rank 1, or the only one, misbehaves as its argument says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  const char *how = argc > 1 ? argv[1] : "";
  int rank, size, sum;
  const char *early = getenv("PMIX_RANK") ? getenv("PMIX_RANK") : getenv("PMI_RANK");
  if (!strcmp(how, "stop early") && atoi(early) == 1) {
    fprintf(stderr, "the model is about to %s\n", how);
    return 0;
  }
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (!strcmp(how, "count neighbours")) {
    MPI_Comm node;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &size);
    printf("%d\n", size);
    return MPI_Finalize();
  }
  if (rank == (size > 1) && *how && strcmp(how, "stop all")) {
    fprintf(stderr, "the model is about to %s\n", how);
    if (!strcmp(how, "segfault")) raise(SIGSEGV);
    if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, 5);
    if (!strcmp(how, "abort with 256")) MPI_Abort(MPI_COMM_WORLD, 256);
    exit(strcmp(how, "stop") ? 3 : 0); /* as Fortran's stop with a text does */
  }
  if (!strcmp(how, "stop all")) exit(0);
  if (*how) pause(); /* in a collective, it might be the first to fail */
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) printf("%d ranks, sum %d\n", size, sum);
  return MPI_Finalize();
}
