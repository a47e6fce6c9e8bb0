// All of troupe. It needs only a C++20 compiler; CUDA's types are in <troupe/cuda.hpp>.
#pragma once

#include <troupe/collectives.hpp>
#include <troupe/data_parallel.hpp>
#include <troupe/files.hpp>
#include <troupe/interop.hpp>
#include <troupe/launch.hpp>
#include <troupe/loader.hpp>
#include <troupe/ops/attention.hpp>
#include <troupe/ops/copy.hpp>
#include <troupe/ops/elementwise.hpp>
#include <troupe/ops/indexing.hpp>
#include <troupe/ops/matmul.hpp>
#include <troupe/ops/nn.hpp>
#include <troupe/ops/reduce.hpp>
#include <troupe/ops/views.hpp>
#include <troupe/optimizer.hpp>
#include <troupe/pipeline.hpp>
#include <troupe/program.hpp>
#include <troupe/promise.hpp>
#include <troupe/random.hpp>
#include <troupe/runtime.hpp>
#include <troupe/server.hpp>
#include <troupe/stream.hpp>
#include <troupe/tensor.hpp>
#include <troupe/trace.hpp>
#include <troupe/worker.hpp>
