# Looks for a CUDA build of libtorch, for one example and one benchmark, and makes `troupe_torch`.
# Its own CMake package would change the flags of the whole build.
if(NOT DEFINED TROUPE_TORCH)
  execute_process(
    COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE troupe_torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set(TROUPE_TORCH "${troupe_torch_folder}" CACHE PATH "The folder of libtorch, or of Python's torch")

if(TROUPE_TORCH AND EXISTS ${TROUPE_TORCH}/lib/libtorch_cuda.so)
  add_library(troupe_torch INTERFACE)
  target_include_directories(troupe_torch SYSTEM INTERFACE
    ${TROUPE_TORCH}/include ${TROUPE_TORCH}/include/torch/csrc/api/include)
  target_link_directories(troupe_torch INTERFACE ${TROUPE_TORCH}/lib)
  target_link_options(troupe_torch INTERFACE LINKER:--no-as-needed LINKER:--allow-shlib-undefined)
  target_link_libraries(troupe_torch INTERFACE torch_cuda torch_cpu c10_cuda c10 CUDA::cudart)
endif()
