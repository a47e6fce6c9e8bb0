// Models from PyTorch, as `torch.export.save` writes them.
#pragma once

#include <troupe/data_parallel.hpp>
#include <troupe/server.hpp>

namespace troupe {

/// A forward function, made of troupe's ops. It holds no weights, so nothing is on a GPU yet. They
/// keep PyTorch's names. A cheap, thread-safe handle, which keeps the file open.
class ImportedModel {
 public:
  struct Input {
    std::string name;
    DType dtype;
    /// That of the example which it was exported with.
    Shape shape;
    /// By axis, whether its size may be another.
    std::vector<bool> is_dynamic;
  };
  /// The tensors among the module's arguments, in order. Other arguments were fixed at the export.
  const std::vector<Input>& inputs() const;

  /// The parameters, buffers and constants, on a worker, or replicated on a group. A tied weight
  /// has only its first name. A floating `type` is that of the parameters, and so of the products.
  Weights weights(const Group& group, std::optional<DType> type = {}) const;

  /// The tensors among the module's results, in order. It writes no input, and only the buffers
  /// that the module would.
  Tensors operator()(const Weights& weights, const Tensors& inputs) const;

  // For a `DataParallel`. The values are in host memory, mapped from the file.

  std::vector<Parameter> parameters() const;
  /// With the constants.
  std::vector<Parameter> buffers() const;

  /// A shard is the model's inputs, and then `others`, such as labels.
  using Loss = std::function<Losses(const Tensors& outputs, const Tensors& others)>;
  /// A new layer starts at each module that `cuts` names. `*` stands for one part of a name, as in
  /// "model.layers.*".
  std::vector<DataParallel::Layer> layers(const std::vector<std::string>& cuts,
                                          const Loss& loss) const;

  /// What the module's `load_state_dict` takes, with tied weights under all of their names. A
  /// trainer gives its master weights. These block.
  NamedArrays state_dict(const Weights& weights) const;
  NamedArrays state_dict(const DataParallel& trainer) const;
  NamedArrays state_dict(const Optimizer& optimizer) const;

  /// A server with a copy of `weights`. Its `swap_weights` takes them in the order of
  /// `Weights::all`. By default, a request's rows have the example's shapes.
  Server serve(const Server::Replicas& replicas, const Weights& weights, ServerOptions options = {},
               std::vector<ServerInput> inputs = {}) const;

 private:
  friend ImportedModel import_model(const std::string& path);
  struct State;
  explicit ImportedModel(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const;

  std::shared_ptr<const State> state_;
};

/// Reads a `.pt2` archive of PyTorch 2.9 or later. Nothing in it is run or unpickled. If it has ops
/// that troupe lacks, the error lists them all.
ImportedModel import_model(const std::string& path);

}  // namespace troupe
