find_package(GTest QUIET)
troupe_require(GTest_FOUND "libgtest-dev and libgmock-dev")

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/(cuda|programs|package|stand_in)/")
add_executable(troupe_tests ${sources})
troupe_target_options(troupe_tests)
# Heavier optimisation would double the build time, and save less than that.
target_compile_options(troupe_tests PRIVATE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:-O1>"
  "$<$<CONFIG:Sanitized>:-O0>")
target_compile_definitions(troupe_tests PRIVATE TROUPE_TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(troupe_tests PRIVATE .)
target_link_libraries(troupe_tests PRIVATE example_support troupe_objects troupe_mpi GTest::gmock ZLIB::ZLIB)

if(TROUPE_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)
  target_sources(troupe_tests PRIVATE ${cuda_sources})
  target_compile_definitions(troupe_tests PRIVATE TROUPE_TEST_CUDA)
  target_include_directories(troupe_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})

  add_library(nvtx_spy MODULE programs/nvtx_spy.cpp)
  troupe_target_options(nvtx_spy)
  target_link_libraries(nvtx_spy PRIVATE CUDA::toolkit)

  add_subdirectory(stand_in)
  add_dependencies(troupe_tests troupe_stand_in troupe_fake_cuda)
endif()
troupe_compile_by_folder(troupe_tests)

function(troupe_test_program name)
  add_executable(${name} programs/${name}.cpp)
  troupe_target_options(${name})
  target_link_libraries(${name} PRIVATE troupe::troupe ${ARGN})
endfunction()
troupe_test_program(copy_file)
troupe_test_program(endings)
troupe_test_program(gpt_logits example_support troupe::troupe)
troupe_test_program(planted_race)
troupe_test_program(static_runtime)

add_library(caf_memory OBJECT programs/caf_memory.cpp)
troupe_target_options(caf_memory)
if(CMAKE_CXX_FLAGS_SANITIZED MATCHES "sanitize=thread")
  foreach(program troupe_tests planted_race static_runtime)
    target_link_libraries(${program} PRIVATE caf_memory)
  endforeach()
endif()

function(troupe_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  # Some of these fill the GPU's memory on purpose.
  if(troupe_capabilities AND NOT name MATCHES "host")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900
    ENVIRONMENT TROUPE_CACHE=${PROJECT_BINARY_DIR}/kernel-cache)
endfunction()
set(here ${CMAKE_CURRENT_SOURCE_DIR})

# Few processes, since starting CUDA takes longer than most tests do.
foreach(shard RANGE 3)
  troupe_test(host_${shard} env GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=${shard}
    $<TARGET_FILE:troupe_tests> --gtest_brief=1 --gtest_filter=-*/cuda*:StandIn*:Fake*)
endforeach()
troupe_test(cuda troupe_tests --gtest_brief=1 --gtest_filter=*/cuda* --need-gpu)
troupe_test(programs bash ${here}/examples/programs.sh $<TARGET_FILE_DIR:train_mlp>)
troupe_test(endings_host bash ${here}/programs/endings.sh ${CMAKE_CURRENT_BINARY_DIR} host)
troupe_test(endings_cuda bash ${here}/programs/endings.sh ${CMAKE_CURRENT_BINARY_DIR} cuda)
set(with_python bash ${here}/scripts/with_python.sh ${PROJECT_BINARY_DIR})
troupe_test(interchange ${with_python} ml_dtypes,numpy,safetensors
  ${here}/io/interchange.py $<TARGET_FILE:copy_file>)
troupe_test(pretrained ${with_python} huggingface_hub,numpy,safetensors
  ${here}/examples/pretrained.py ${PROJECT_BINARY_DIR})
troupe_test(embeddings ${with_python} huggingface_hub,numpy,safetensors
  ${here}/examples/embeddings.py ${PROJECT_BINARY_DIR})
if(TROUPE_PYTHON)
  troupe_test(python env PYTHONPATH=${PROJECT_BINARY_DIR}/python ${with_python} huggingface_hub,hypothesis,jinja2,ml_dtypes,numpy,pytest,tokenizers
    -m pytest -q -rsfE -p no:cacheprovider ${here}/python)
endif()
troupe_test(differentiated_ops bash ${here}/scripts/differentiated_ops.sh)
troupe_test(layers bash ${here}/scripts/layers.sh)
troupe_test(type_names python3 ${here}/scripts/type_names.py)
if(TROUPE_BENCH)
  troupe_test(benchmarked_ops bash ${here}/scripts/benchmarked_ops.sh $<TARGET_FILE:ops>)
endif()
troupe_test(architectures ${CMAKE_COMMAND} -P ${here}/scripts/architectures.cmake)
troupe_test(docs bash ${here}/docs/compile.sh ${CMAKE_CXX_COMPILER} $<TARGET_FILE:troupe>)
if(TROUPE_HAS_CUDA)
  set(stand_in $<TARGET_FILE:troupe_stand_in>)
  troupe_test(fake_gpus env LD_PRELOAD=${stand_in}:$<TARGET_FILE:troupe_fake_cuda>
    $<TARGET_FILE:troupe_tests> --gtest_brief=1 --gtest_filter=StandIn*:Fake*)
  set_tests_properties(fake_gpus PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED")
  troupe_test(stand_in_gpus env TROUPE_STAND_IN_LIBRARY=${stand_in}
    bash ${here}/stand_in/suite.sh $<TARGET_FILE:troupe_tests>)
  set_tests_properties(stand_in_gpus PROPERTIES TIMEOUT 3600)
endif()
if(TROUPE_HAS_MPI)
  troupe_test_program(own_mpi MPI::MPI_CXX)
  troupe_test(mpi_host bash ${here}/job/mpi.sh ${PROJECT_BINARY_DIR} host)
  troupe_test(mpi_cuda bash ${here}/job/mpi.sh ${PROJECT_BINARY_DIR} cuda)
endif()
if(TROUPE_INSTALL AND TROUPE_EXAMPLES)
  troupe_test(package bash ${here}/package/check.sh ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
endif()
