// Runs a test on the host back end and on every GPU.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include <troupe/troupe.hpp>

namespace troupe::test {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

/// Long enough for anything that is not stuck.
inline constexpr std::chrono::seconds patience = 60s;

inline constexpr std::int64_t mebibyte = 1 << 20;

struct Target {
  Backend backend;
  /// Worker 0's GPU. The other workers go round the rest.
  int first_gpu;

  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << to_string(target.backend);
  }
};
/// At least one, so that its tests are reported as skipped where there is no GPU.
std::vector<Target> gpu_targets();
std::vector<Target> all_targets();
std::string target_name(const testing::TestParamInfo<Target>& info);

/// Fails a test that leaves a failure unobserved, unless it takes that with `unobserved`.
class BackendTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static bool on_cuda() { return GetParam().backend == Backend::cuda; }
  /// Fills in the back end and the handler.
  Options on_target(Options options);
  /// Replaces the test's runtime.
  Runtime& start(Options options = {.workers = 2});
  void stop() { runtime_.reset(); }
  /// Starts one with two workers if there is none.
  Runtime& runtime() { return runtime_ ? *runtime_ : start(); }
  Worker worker(int index = 0) { return runtime().worker(index); }
  /// Takes the messages that the handler has got so far.
  std::vector<std::string> unobserved();

 private:
  std::mutex mutex_;
  std::vector<std::string> unobserved_;
  std::unique_ptr<Runtime> runtime_;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TROUPE_BACKEND_SUITE(Suite) \
  using Suite = BackendTest;        \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(all_targets()), target_name)
// NOLINTEND(bugprone-macro-parentheses)

/// Whether `action` throws an `Error` with this code, whose message holds all of `words`.
testing::AssertionResult fails_with(ErrorCode code, const std::vector<std::string>& words,
                                    const std::function<void()>& action);

#define EXPECT_FAILS(code, expression, ...) \
  EXPECT_TRUE(fails_with(ErrorCode::code, {__VA_ARGS__}, [&] { static_cast<void>(expression); }))
#define EXPECT_REJECTED(expression, ...) EXPECT_FAILS(invalid_argument, expression, __VA_ARGS__)

std::vector<float> floats(const Tensor& tensor);

/// What this environment variable says, for a longer or a shorter run.
int setting(const char* name, int otherwise);

/// Whether it comes true within `patience`.
bool eventually(const std::function<bool()>& condition);

/// What the process prints to stderr during `action`.
std::string stderr_of(const std::function<void()>& action);

/// A folder that is removed with all it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string operator/(const std::string& name) const { return path_ + '/' + name; }

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);
/// A vector on `worker`.
template <class T = float>
Tensor vector_on(const Worker& worker, const std::vector<std::type_identity_t<T>>& values) {
  return worker.upload(values, {std::ssize(values)});
}
/// A vector of two on each of this process's members.
Tensors filled(const Group& group, double value);
/// Sends a function that throws "boom", so that `tensor` is marked as failed.
void spoil(const Tensor& tensor);

}  // namespace troupe::test
