// Reading the graph of PyTorch's schema 8: its values, its nodes and their arguments.
#pragma once

#include <map>
#include <set>

#include "import/exported.hpp"
#include "io/json.hpp"

namespace troupe::detail {

/// The schema's unions are objects with one key.
std::pair<std::string, const Json&> only_member(const Json& choice);
std::int64_t read_integer(const Json& number);

/// What has kept a model from being imported, and the modules that have each.
using Unsupported = std::map<std::string, std::set<std::string>>;

/// Adds to a program. Each graph has names of its own.
class GraphReader {
 public:
  GraphReader(const Json& graph, ExportedProgram& program, Unsupported& unsupported)
      : graph_(graph), program_(program), unsupported_(unsupported) {}

  /// A new value of the graph's, by its name. `user` is for errors.
  ValueId define(const std::string& name, const std::string& user);
  void give_name(const std::string& name, ValueId value) { names_[name] = reference_to(value); }
  ExportedValue read_tensor(const Json& description, const std::string& user) const;
  Argument read_argument(const Json& argument) const;
  void read_nodes();

 private:
  Argument read_item(std::string_view kind, const Json& item) const;
  void read_node(const Json& node);
  void read_results(const Json& argument, ExportedStep& step, const std::string& user);
  /// For `no_grad` and `autocast`, whose ops become this graph's own.
  void read_region(const Json& node, std::size_t graph_at, bool stops_gradients);

  const Json& graph_;
  ExportedProgram& program_;
  Unsupported& unsupported_;
  std::map<std::string, Argument> names_;
};

}  // namespace troupe::detail
