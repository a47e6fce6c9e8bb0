# The system packages that the library needs. `./run` installs them.

function(troupe_require variable package)
  if(NOT ${variable})
    message(FATAL_ERROR "A package is missing: ${package}. Install it, or let ./run do that.")
  endif()
endfunction()

find_package(Threads REQUIRED)
find_package(fmt QUIET)
troupe_require(fmt_FOUND libfmt-dev)

# None of these has a CMake package on every supported system.
find_path(CAF_INCLUDE_DIR caf/atom.hpp)
find_library(CAF_LIBRARY caf_core)
troupe_require(CAF_INCLUDE_DIR "libcaf-dev (CAF 0.17)")
troupe_require(CAF_LIBRARY "libcaf-dev (CAF 0.17)")

find_path(CONCURRENTQUEUE_INCLUDE_DIR
  NAMES concurrentqueue/concurrentqueue.h concurrentqueue/moodycamel/concurrentqueue.h)
troupe_require(CONCURRENTQUEUE_INCLUDE_DIR libconcurrentqueue-dev)

find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas)
find_library(CBLAS_LIBRARY openblas)
troupe_require(CBLAS_INCLUDE_DIR libopenblas-dev)
troupe_require(CBLAS_LIBRARY libopenblas-dev)

find_path(JSON_INCLUDE_DIR nlohmann/json.hpp)
troupe_require(JSON_INCLUDE_DIR nlohmann-json3-dev)

find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
troupe_require(DLPACK_INCLUDE_DIR libdlpack-dev)

find_path(XXHASH_INCLUDE_DIR xxhash.h)
troupe_require(XXHASH_INCLUDE_DIR libxxhash-dev)

find_package(ZLIB QUIET)
troupe_require(ZLIB_FOUND zlib1g-dev)
find_path(ZIP_INCLUDE_DIR zip.h)
find_library(ZIP_LIBRARY zip)
troupe_require(ZIP_INCLUDE_DIR libzip-dev)
troupe_require(ZIP_LIBRARY libzip-dev)

set(TROUPE_HAS_MPI OFF)
if(TROUPE_MPI STREQUAL "AUTO" OR TROUPE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  set(TROUPE_HAS_MPI ${MPI_CXX_FOUND})
  if(NOT TROUPE_MPI STREQUAL "AUTO")
    troupe_require(MPI_CXX_FOUND libopenmpi-dev)
  endif()
endif()
