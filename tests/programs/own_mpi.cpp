// A program that starts and ends MPI itself. With an argument, it asks for no thread support.
#include <iostream>

#include <mpi.h>

#include <troupe/troupe.hpp>

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, argc > 1 ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
  try {
    const troupe::Runtime runtime({.backend = troupe::Backend::host});
    const troupe::Tensor x = runtime.worker(0).full({}, 21);
    runtime.world().all_reduce({x});
    MPI_Barrier(MPI_COMM_WORLD);
    std::cout << "sum " << x.item<float>().get() << '\n';
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Finalize();
}
