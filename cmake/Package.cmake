# The examples' names are too plain for /usr/bin. CMake looks for packages under /opt by itself.
if(CPACK_GENERATOR STREQUAL "DEB")
  set(CPACK_PACKAGING_INSTALL_PREFIX /opt/troupe)
endif()
