// Hands the flags to CLI11.
#include "flags.hpp"

#include <filesystem>
#include <fstream>

#include <CLI/CLI.hpp>

namespace example {

namespace {

template <class T>
void add_number(CLI::App& app, const std::string& name, T& value, T least, T most,
                const std::string& help) {
  CLI::Option* option =
      app.add_option(name, value, help)->check(CLI::Range(least, most).description(""));
  if (value >= least) option->capture_default_str();
}

}  // namespace

Flags::Flags(const std::string& description) : app_(std::make_shared<CLI::App>(description)) {}

void Flags::add(const std::string& name, int& value, int least, int most, const std::string& help) {
  add_number(*app_, name, value, least, most, help);
}

void Flags::add(const std::string& name, std::int64_t& value, std::int64_t least, std::int64_t most,
                const std::string& help) {
  add_number(*app_, name, value, least, most, help);
}

void Flags::add(const std::string& name, std::string& value, const std::string& help) {
  app_->add_option(name, value, help)->capture_default_str();
}

void Flags::add(const std::string& name, std::string& value,
                const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(name, value, help)->check(CLI::IsMember(choices))->capture_default_str();
}

void Flags::add(const std::string& name, double& value, const std::string& help) {
  app_->add_option(name, value, help)->check(CLI::PositiveNumber)->capture_default_str();
}

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
}

void Flags::add_backend(troupe::Options& options) {
  const auto choose = [&options](const std::string& name) {
    if (name != "auto")
      options.backend = name == "cuda" ? troupe::Backend::cuda : troupe::Backend::host;
  };
  app_->add_option_function<std::string>("--backend", choose,
                                         "Default: auto, which is CUDA if there is a GPU")
      ->check(CLI::IsMember({"auto", "cuda", "host"}));
}

void Flags::add_runtime(troupe::Options& options) {
  add("--workers", options.workers, 1, 1024,
      "In each process. Default: one per GPU, or two on the host");
  add_backend(options);
}

std::optional<int> Flags::parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app_->exit(error);
  }
}

void require_writable(const std::string& path) {
  const bool existed = std::filesystem::exists(path);
  if (!std::ofstream(path, std::ios::app))
    throw std::system_error(errno, std::generic_category(), "--save " + path + ": cannot write it");
  if (!existed) std::filesystem::remove(std::filesystem::canonical(path));
}

}  // namespace example
