// The fixture, and the checks of errors.
#include "support/fixture.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>
#include <utility>

namespace troupe::test {

std::vector<Target> gpu_targets() {
  std::vector<Target> targets{{Backend::cuda, 0}};
  for (int gpu = 1; gpu < gpu_count(); ++gpu) targets.push_back({Backend::cuda, gpu});
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = gpu_targets();
  targets.insert(targets.begin(), {Backend::host, 0});
  return targets;
}

std::string target_name(const testing::TestParamInfo<Target>& info) {
  return info.param.backend == Backend::host ? "host"
                                             : "cuda" + std::to_string(info.param.first_gpu);
}

void BackendTest::SetUp() {
  if (on_cuda() && gpu_count() == 0) GTEST_SKIP() << "no GPU is usable";
}

void BackendTest::TearDown() {
  stop();
  EXPECT_THAT(unobserved(), testing::IsEmpty());
}

Options BackendTest::on_target(Options options) {
  options.backend = GetParam().backend;
  if (on_cuda()) {
    options.simulated_gpus = 1;
    options.check.reset();
    for (int i = 0; i < gpu_count(); ++i)
      options.gpus.push_back((GetParam().first_gpu + i) % gpu_count());
  }
  if (const int seed = setting("TROUPE_TEST_CHECK", -1); seed >= 0 && !on_cuda() && !options.check)
    options.check = {.seed = static_cast<unsigned>(seed)};
  options.on_unobserved_error = [this](const Error& error) {
    const std::lock_guard lock(mutex_);
    unobserved_.emplace_back(error.what());
  };
  return options;
}

Runtime& BackendTest::start(Options options) {
  stop();
  runtime_ = std::make_unique<Runtime>(on_target(std::move(options)));
  return *runtime_;
}

std::vector<std::string> BackendTest::unobserved() {
  const std::lock_guard lock(mutex_);
  return std::exchange(unobserved_, {});
}

testing::AssertionResult fails_with(ErrorCode code, const std::vector<std::string>& words,
                                    const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.code() != code) return testing::AssertionFailure() << "wrong code for: " << message;
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) {
        return testing::AssertionFailure() << '"' << word << "\" is missing from: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::vector<float> floats(const Tensor& tensor) { return tensor.download<float>().get(); }

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? std::stoi(value) : otherwise;
}

bool eventually(const std::function<bool()>& condition) {
  for (const auto end = std::chrono::steady_clock::now() + patience;
       std::chrono::steady_clock::now() < end;) {
    if (condition()) return true;
    std::this_thread::sleep_for(1ms);
  }
  return false;
}

std::string stderr_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  // An exception that ends another thread would otherwise end the program without a word.
  static std::terminate_handler usual = nullptr;
  usual = std::set_terminate([] {
    const std::string said = testing::internal::GetCapturedStderr();
    std::cerr << said;
    usual();
  });
  try {
    action();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  std::set_terminate(usual);
  return testing::internal::GetCapturedStderr();
}

Scratch::Scratch() : path_(std::filesystem::temp_directory_path() / "troupe-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

Tensors filled(const Group& group, double value) {
  Tensors tensors;
  for (const Worker& worker : group.workers()) tensors.push_back(worker.full({2}, value));
  return tensors;
}

void spoil(const Tensor& tensor) {
  tensor.worker().launch({.name = "spoil", .writes = {tensor}},
                         [](LaunchContext&) { throw std::runtime_error("boom"); });
}

}  // namespace troupe::test
