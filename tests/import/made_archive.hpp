// Archives in the form that torch.export.save gives them, made without PyTorch.
#pragma once

#include <nlohmann/json.hpp>
#include <zip.h>

#include "support/fixture.hpp"

namespace troupe::test {

using nlohmann::json;
using ZipEntries = std::map<std::string, std::string>;

inline void write_zip(const std::string& path, const ZipEntries& entries, bool compresses = false) {
  zip_t* zip = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  ASSERT_NE(zip, nullptr);
  for (const auto& [name, bytes] : entries) {
    const zip_int64_t number = zip_file_add(
        zip, ("net/" + name).c_str(), zip_source_buffer(zip, bytes.data(), bytes.size(), 0), 0);
    zip_set_file_compression(zip, number, compresses ? ZIP_CM_DEFLATE : ZIP_CM_STORE, 0);
  }
  ASSERT_EQ(zip_close(zip), 0);
}

/// A size of -1 is the batch's, which is dynamic.
inline json tensor_description(const std::vector<std::int64_t>& sizes, int type = 7) {
  json own{{"dtype", type},
           {"sizes", json::array()},
           {"strides", json::array()},
           {"layout", 7},
           {"storage_offset", {{"as_int", 0}}},
           {"requires_grad", true}};
  const json batch{
      {"as_expr",
       {{"expr_str", "Symbol('s0', positive=True, integer=True)"}, {"hint", {{"as_int", 2}}}}}};
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    own["sizes"].push_back(sizes[axis] < 0 ? batch : json{{"as_int", sizes[axis]}});
    std::int64_t stride = 1;
    for (const std::int64_t later : std::span(sizes).subspan(axis + 1))
      stride *= later < 0 ? 2 : later;
    own["strides"].push_back({{"as_int", stride}});
  }
  return own;
}

inline json tensor_named(const std::string& name) { return {{"as_tensor", {{"name", name}}}}; }

struct MadeArchive {
  /// linear(x, w).relu_(), where x is [batch, 3] and w is {{1, 2, 3}, {-4, 5, -6}}.
  MadeArchive() {
    graph()["tensor_values"]["x"] = tensor_description({-1, 3});
    model["graph_module"]["signature"] = {
        {"input_specs",
         {{{"parameter", {{"arg", {{"name", "p_w"}}}, {"parameter_name", "layer.w"}}}},
          {{"user_input", {{"arg", tensor_named("x")}}}}}}};
    add("linear.default", {{"input", tensor_named("x")}, {"weight", tensor_named("p_w")}}, "y",
        tensor_description({-1, 2}));
    add("relu_.default", {{"self", tensor_named("y")}}, "z", tensor_description({-1, 2}));
  }

  json& graph() { return model["graph_module"]["graph"]; }

  /// Its result becomes the model's.
  void add(const std::string& op, const std::vector<std::pair<std::string, json>>& arguments,
           const std::string& result, const json& description) {
    json inputs = json::array();
    for (const auto& [name, argument] : arguments)
      inputs.push_back({{"name", name}, {"arg", argument}});
    graph()["nodes"].push_back(
        {{"target",
          op.find('.') == op.rfind('.') && !op.ends_with(".default") ? op : "torch.ops.aten." + op},
         {"inputs", inputs},
         {"outputs", json::array({tensor_named(result)})},
         {"metadata", {{"nn_module_stack", "L__self__,,Net;L__self__layer,layer,Layer"}}}});
    graph()["tensor_values"][result] = description;
    model["graph_module"]["signature"]["output_specs"] =
        json::array({{{"user_output", {{"arg", tensor_named(result)}}}}});
  }

  ZipEntries entries() const {
    constexpr std::array<float, 6> values{1, 2, 3, -4, 5, -6};
    return {
        {"archive_format", "pt2"},
        {"models/model.json", model.dump()},
        {"data/weights/model_weights_config.json", json{{"config", {{"layer.w", weight}}}}.dump()},
        {"data/weights/weight_0", {reinterpret_cast<const char*>(values.data()), sizeof(values)}}};
  }

  ImportedModel imported(const std::string& path) const {
    write_zip(path, entries());
    return import_model(path);
  }

  json model{{"schema_version", {{"major", 8}, {"minor", 20}}},
             {"range_constraints", {{"s0", {{"min_val", 2}, {"max_val", 9}}}}},
             {"guards_code", json::array({"(L['x'].size()[0] % 7) != 0"})}};
  json weight{{"path_name", "weight_0"},
              {"use_pickle", false},
              {"tensor_meta", tensor_description({2, 3})}};
};

}  // namespace troupe::test
