# The language level and warnings of every target in this project.

function(troupe_target_options target)
  set(warnings -Wall -Wextra -Wpedantic -Wnon-virtual-dtor -Woverloaded-virtual)
  set(nvcc_warnings -Xcompiler=-Wall,-Wextra)
  if(TROUPE_WERROR)
    list(APPEND warnings -Werror)
    list(APPEND nvcc_warnings -Werror=all-warnings)
  endif()
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CUDA_STANDARD 20)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;${nvcc_warnings}>")
endfunction()

# Compiles each folder's files as one, since most of the time goes into the headers that they share.
# The subfolders of actors/, api/, compiler/ and train/ join their parent. The name makes clang's analyser look into the
# files that are included.
function(troupe_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    string(REGEX REPLACE "(/src/(actors|api|compiler|train))/[^/]+$" "\\1" folder ${folder})
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP UnifiedSource_${folder})
  endforeach()
endfunction()
