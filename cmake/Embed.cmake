# Writes a header that holds these files of the project as `embedded_files`, for NVRTC.
function(troupe_embed header)
  set(entries "")
  foreach(name ${ARGN})
    file(READ ${PROJECT_SOURCE_DIR}/${name} text)
    string(APPEND entries "    std::pair(\"${name}\", R\"embedded(${text})embedded\"),\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${name})
  endforeach()
  file(CONFIGURE OUTPUT ${header} @ONLY CONTENT
    "#pragma once\n#include <array>\n#include <utility>\nconstexpr std::array embedded_files{\n@entries@};\n")
endfunction()
