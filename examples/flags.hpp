// The examples' command lines. CLI11 stays behind this, since it takes long to compile.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <troupe/troupe.hpp>

namespace CLI {
class App;
}

namespace example {

/// The help shows a variable's value as the default, unless that is empty or out of range.
class Flags {
 public:
  explicit Flags(const std::string& description);

  void add(const std::string& name, int& value, int least, int most, const std::string& help);
  void add(const std::string& name, std::int64_t& value, std::int64_t least, std::int64_t most,
           const std::string& help);
  void add(const std::string& name, std::string& value, const std::string& help);
  void add(const std::string& name, std::string& value, const std::vector<std::string>& choices,
           const std::string& help);
  /// A number above 0.
  void add(const std::string& name, double& value, const std::string& help);
  void add(const std::string& name, bool& value, const std::string& help);
  void add_backend(troupe::Options& options);
  /// `--workers` and `--backend`.
  void add_runtime(troupe::Options& options);

  /// The exit status, if the program should end: after the help, or after a message.
  std::optional<int> parse(int argc, char** argv);

 private:
  std::shared_ptr<CLI::App> app_;
};

/// For `--save`, so that a wrong path does not cost a run. It leaves a file that is there as it is.
void require_writable(const std::string& path);

}  // namespace example
