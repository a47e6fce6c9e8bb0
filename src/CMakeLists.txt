file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/kernels/*.cpp)
# These depend on what was found, and are added below.
list(FILTER sources EXCLUDE REGEX "/device/(cuda/.+|no_cuda.cpp|mpi.cpp|no_mpi.cpp)$")

# The tests link these directly, since the library exports only the public API.
add_library(troupe_objects OBJECT ${sources})
troupe_target_options(troupe_objects)
set_target_properties(troupe_objects PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(troupe_objects PUBLIC ${PROJECT_SOURCE_DIR}/include . ${PROJECT_SOURCE_DIR})
target_include_directories(troupe_objects SYSTEM PUBLIC
  ${CAF_INCLUDE_DIR} ${CONCURRENTQUEUE_INCLUDE_DIR} ${CBLAS_INCLUDE_DIR} ${JSON_INCLUDE_DIR} ${DLPACK_INCLUDE_DIR}
  ${XXHASH_INCLUDE_DIR} ${ZIP_INCLUDE_DIR})
target_link_libraries(troupe_objects PUBLIC ${CAF_LIBRARY} ${CBLAS_LIBRARY} ${ZIP_LIBRARY} ZLIB::ZLIB fmt::fmt
  Threads::Threads)
# With contraction, a formula could round differently from one kernel to the next.
target_compile_options(troupe_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-semantic-interposition>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")

if(TROUPE_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS device/cuda/*.cpp ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
  # Each of these would spend most of its time on the headers that they share.
  set(small_kernels combine norm_grad peer_exchange quantize scan small_table softmax thin_product top_k transpose)
  list(TRANSFORM small_kernels REPLACE ".+" "${PROJECT_SOURCE_DIR}/kernels/cuda/\\0.cu")
  list(REMOVE_ITEM cuda_sources ${small_kernels})
  list(TRANSFORM small_kernels REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" small_kernels ${small_kernels})
  file(CONFIGURE OUTPUT small_kernels.cu CONTENT "${small_kernels}")
  target_sources(troupe_objects PRIVATE ${cuda_sources} ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)
  troupe_embed(${CMAKE_CURRENT_BINARY_DIR}/generated/embedded_files.hpp kernels/arithmetic.hpp
    kernels/formulas.hpp kernels/philox.hpp kernels/generated/jobs.hpp kernels/generated/basics.cuh
    kernels/generated/elementwise.cuh kernels/generated/region.cuh)
  target_include_directories(troupe_objects SYSTEM PRIVATE
    ${NCCL_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/generated)
  target_link_libraries(troupe_objects PUBLIC
    CUDA::cudart CUDA::cublas CUDA::cublasLt CUDA::nvrtc ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
  file(CONFIGURE OUTPUT generated/hopper_build.hpp CONTENT "#cmakedefine01 TROUPE_HAS_HOPPER\n")
  if(TROUPE_HAS_HOPPER)
    # Its instructions are for this one architecture, and no later one has them.
    add_library(troupe_hopper STATIC ${PROJECT_SOURCE_DIR}/kernels/cuda/hopper/launch.cu
      ${PROJECT_SOURCE_DIR}/kernels/cuda/hopper/thin_product.cu)
    troupe_target_options(troupe_hopper)
    set_target_properties(troupe_hopper PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_ARCHITECTURES 90a-real)
    target_include_directories(troupe_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include . ${PROJECT_SOURCE_DIR})
    target_include_directories(troupe_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/generated)
    target_compile_options(troupe_hopper PRIVATE -fmad=false)
    target_link_libraries(troupe_objects PUBLIC troupe_hopper)
  endif()
  if(TROUPE_HAS_CUDNN)
    target_sources(troupe_objects PRIVATE device/cuda/cudnn/plan.cpp)
    target_link_libraries(troupe_objects PUBLIC troupe_cudnn)
  else()
    target_sources(troupe_objects PRIVATE device/cuda/cudnn/absent.cpp)
  endif()
else()
  target_sources(troupe_objects PRIVATE device/no_cuda.cpp)
endif()

troupe_compile_by_folder(troupe_objects)
# The loops above the kernels run over a handful of axes, where vectorising costs more than it saves.
foreach(folder core compiler api train generate models pipeline io job codegen)
  set_source_files_properties(
    ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/troupe_objects.dir/Unity/unity_UnifiedSource_${folder}_cxx.cxx
    PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
endforeach()

# These are large, and only describe calls.
foreach(folder cudnn import)
  set_source_files_properties(
    ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/troupe_objects.dir/Unity/unity_UnifiedSource_${folder}_cxx.cxx
    PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
endforeach()

# The wheel's library is made of the same objects, but for this one.
function(troupe_mpi_objects name has_mpi)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL $<IF:$<BOOL:${has_mpi}>,device/mpi.cpp,device/no_mpi.cpp>)
  troupe_target_options(${name})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include . ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC fmt::fmt $<$<BOOL:${has_mpi}>:MPI::MPI_CXX>)
endfunction()
troupe_mpi_objects(troupe_mpi ${TROUPE_HAS_MPI})
troupe_mpi_objects(troupe_no_mpi OFF)

function(troupe_shared_library name mpi)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE $<BUILD_INTERFACE:troupe_objects> $<BUILD_INTERFACE:${mpi}>)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME troupe
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    LINKER_LANGUAGE CXX LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map INSTALL_RPATH_USE_LINK_PATH ON)
  # Calls within the library are direct, which is a good part of the cost of sending an op.
  target_link_options(${name} PRIVATE
    LINKER:-Bsymbolic-functions LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endfunction()
# MPI has to match the machine's own mpirun, so a wheel cannot hold it.
troupe_shared_library(troupe_for_wheel troupe_no_mpi EXCLUDE_FROM_ALL)
set_target_properties(troupe_for_wheel PROPERTIES LIBRARY_OUTPUT_DIRECTORY for_wheel)

troupe_shared_library(troupe troupe_mpi)
add_library(troupe::troupe ALIAS troupe)
target_compile_features(troupe INTERFACE cxx_std_20)
target_include_directories(troupe INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
