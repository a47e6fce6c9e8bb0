# Looks for CUTLASS's headers, if the build is for sm_90, and sets TROUPE_HAS_HOPPER.
# scripts/common.sh installs them into the build folder if they are missing.

set(TROUPE_HAS_HOPPER OFF)
if(TROUPE_HAS_CUDA AND "${CMAKE_CUDA_ARCHITECTURES}" MATCHES "(^|;)(90|all|native)")
  find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90_gmma.hpp
    HINTS ${CUTLASS_ROOT} $ENV{CUTLASS_ROOT} ${PROJECT_BINARY_DIR}/cudnn
    PATH_SUFFIXES include cutlass_library/source/include)
  if(CUTLASS_INCLUDE_DIR)
    set(TROUPE_HAS_HOPPER ON)
  else()
    message(STATUS "troupe: building without CUTLASS, which was not found, so attention is slower on sm_90")
  endif()
endif()
