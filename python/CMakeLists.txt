# The package `troupe`. In the build folder it is whole, so PYTHONPATH=build/python finds it.
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
troupe_require(Python_FOUND "python3-dev (Python 3.10 or later)")
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3 CONFIG QUIET)
troupe_require(nanobind_FOUND "nanobind 3, with pip")

set(package ${CMAKE_CURRENT_BINARY_DIR}/troupe)
file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NB_DOMAIN troupe ${sources})
troupe_target_options(_core)
troupe_compile_by_folder(_core)
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
# For the few helpers in core/ that scripts/layers.py allows.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE troupe::troupe)
# With an RPATH in the place of a RUNPATH, the interpreter's own folders count too. So under conda it
# gets conda's newer C++ library, which a later `import torch` needs.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)

foreach(name __init__.py _awaiting.py _habits.py _keywords.py _methods.py _torch.py _export_watch.py py.typed)
  configure_file(troupe/${name} ${package}/${name} COPYONLY)
endforeach()
# To nanobind, the names of in-place ops look private.
nanobind_add_stub(python_stubs INCLUDE_PRIVATE MODULE troupe._core OUTPUT ${package}/_core.pyi
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
  DEPENDS _core stub_patterns.txt troupe/_methods.py)

# A wheel holds no links, so the library goes in under the name that the module asks for.
if(SKBUILD)
  install(TARGETS _core DESTINATION troupe)
  install(FILES ${package}/_core.pyi DESTINATION troupe)
  install(FILES $<TARGET_FILE:troupe> DESTINATION troupe RENAME $<TARGET_SONAME_FILE_NAME:troupe>)
endif()
