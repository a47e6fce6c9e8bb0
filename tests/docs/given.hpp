// What the manual's snippets take as given.
#pragma once

#include <filesystem>
#include <fstream>
#include <iostream>

#include <troupe/troupe.hpp>

using namespace troupe;
using namespace std::chrono_literals;

extern Runtime runtime;
extern const Worker worker;
extern Tensor a, b, x, y, z, weights, bias, velocity, labels;
extern const HostArray images, classes;
extern std::vector<Parameter> parameters;
extern DataParallel trainer;
extern Loader loader;
extern const Server server;
extern void* their_stream;
extern void* their_memory;
extern std::vector<Stage> stages;
extern std::vector<Tensors> micro_batches, targets;

void restore(const Tensor& tensor);
void their_kernel(void* data, void* stream);
void their_free(void* data);
