# A user's project, with what release 0.2 added. It must build and pass with every later release.
cmake_minimum_required(VERSION 3.25)
project(release_0_2 CXX)
enable_testing()

find_package(troupe 0.2 REQUIRED)

foreach(program ops uses)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE troupe::troupe)
  add_test(NAME ${program} COMMAND ${program})
endforeach()
