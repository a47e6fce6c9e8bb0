# A user's project. It takes troupe from a git URL if it is given one, or else as installed.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(TROUPE_URL)
  include(FetchContent)
  FetchContent_Declare(troupe GIT_REPOSITORY ${TROUPE_URL} GIT_TAG ${TROUPE_TAG})
  set(before "${CMAKE_BUILD_TYPE} ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_STANDARD} ${CMAKE_CXX_EXTENSIONS}")
  FetchContent_MakeAvailable(troupe)
  if(TARGET troupe_tests OR TARGET train_mlp OR
      NOT before STREQUAL "${CMAKE_BUILD_TYPE} ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_STANDARD} ${CMAKE_CXX_EXTENSIONS}")
    message(FATAL_ERROR "As a subproject, troupe must build only the library, and change no flags")
  endif()
else()
  find_package(troupe 0.1 REQUIRED)
endif()

add_executable(consumer hello.cpp)
target_link_libraries(consumer PRIVATE troupe::troupe)
