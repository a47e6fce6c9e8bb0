# Looks for cuDNN 9 and the headers of its front end. Sets TROUPE_HAS_CUDNN, and makes troupe_cudnn.
# scripts/common.sh installs what is missing into the build folder.

set(TROUPE_HAS_CUDNN OFF)
if(TROUPE_HAS_CUDA AND (TROUPE_CUDNN STREQUAL "AUTO" OR TROUPE_CUDNN))
  set(troupe_wheels ${PROJECT_BINARY_DIR}/cudnn)
  set(troupe_roots ${CUDNN_ROOT} $ENV{CUDNN_ROOT} ${troupe_wheels}/nvidia/cudnn)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${troupe_roots} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(CUDNN_LIBRARY libcudnn.so.9 HINTS ${troupe_roots} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
  # A file that only recent front ends have. Those of Debian and Ubuntu are too old.
  find_path(CUDNN_FRONTEND_DIR cudnn_frontend/node/sdpa_support_surface.h
    HINTS ${troupe_roots} ${troupe_wheels} PATH_SUFFIXES include)
  if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUDNN_FRONTEND_DIR)
    set(TROUPE_HAS_CUDNN ON)
  elseif(NOT TROUPE_CUDNN STREQUAL "AUTO")
    message(FATAL_ERROR "TROUPE_CUDNN is on, but cuDNN 9 or its front end was not found. "
      "Set CUDNN_ROOT and CUDNN_FRONTEND_DIR, or let ./run install them.")
  else()
    message(STATUS "troupe: building without cuDNN, which was not found, so attention and convolutions are slower")
  endif()
endif()

if(TROUPE_HAS_CUDNN)
  add_library(troupe_cudnn INTERFACE)
  target_include_directories(troupe_cudnn SYSTEM INTERFACE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_DIR})
  target_compile_definitions(troupe_cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(troupe_cudnn INTERFACE ${CUDNN_LIBRARY} CUDA::cudart CUDA::nvrtc)
endif()
