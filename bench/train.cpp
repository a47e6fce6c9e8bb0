// The training step on troupe, eager and recorded, beside the hand-written graph.
#include "train.hpp"

#include <troupe/troupe.hpp>

#include "measure.hpp"

namespace {

using namespace troupe;
using bench::Network;
using bench::Trainer;

class Model {
 public:
  Model(const Worker& worker, const Network& network, DType type)
      : sigmoid_(network.sigmoid),
        inputs_(cast(worker.upload(network.inputs, {bench::batch, network.widths[0]}), type)),
        labels_(worker.upload(network.labels, {bench::batch})),
        loss_(worker.empty({bench::batch}, type)) {
    for (std::size_t i = 0; i < network.layers(); ++i) {
      const Shape shape{network.widths[i + 1], network.widths[i]};
      layers_.push_back({cast(worker.upload(network.weights[i], shape), type),
                         worker.zeros(shape, type), worker.zeros({shape[0]}, type),
                         worker.zeros({shape[0]}, type)});
    }
  }

  void differentiated_step() const {
    Tensors parameters;
    for (const Layer& layer : layers_)
      parameters.insert(parameters.end(), {layer.weights, layer.bias});
    const auto loss = [&](const Tensors& w) {
      Tensor x = inputs_;
      for (std::size_t i = 0; i < layers_.size(); ++i)
        x = linear(x, w[2 * i], w[(2 * i) + 1], activation(i));
      return mean(cross_entropy(x, labels_).loss);
    };
    const auto update = [&](std::size_t i, const Tensor& gradient) {
      const Layer& layer = layers_[i / 2];
      sgd_(parameters[i], i % 2 == 0 ? layer.velocity : layer.bias_velocity, gradient, bench::rate,
           bench::momentum);
    };
    value_and_grad(loss, parameters, {.on_ready = update});
  }

  void step() const {
    std::vector<Tensor> outputs{inputs_};
    for (std::size_t i = 0; i < layers_.size(); ++i)
      outputs.push_back(linear(outputs.back(), layers_[i].weights, layers_[i].bias, activation(i)));
    Tensor error =
        cross_entropy(outputs.back(), labels_, {.scale = 1.0 / bench::batch}, into(loss_)).gradient;
    for (std::size_t i = layers_.size(); i-- > 0;) {
      const Layer& layer = layers_[i];
      Tensor below;
      if (i > 0)
        below = (sigmoid_ ? sigmoid_grad : relu_grad)(matmul(error, layer.weights), outputs[i], {});
      sgd_(layer.weights, layer.velocity, matmul(transpose(error), outputs[i]), bench::rate,
           bench::momentum);
      sgd_(layer.bias, layer.bias_velocity, sum(error, /*axis=*/0), bench::rate, bench::momentum);
      error = below;
    }
  }

  std::vector<std::vector<float>> parameters() const {
    std::vector<std::vector<float>> all;
    for (const Layer& layer : layers_) {
      for (const Tensor& tensor : {layer.weights, layer.bias})
        all.push_back(cast(tensor, DType::f32).download<float>().get());
    }
    return all;
  }

 private:
  Activation activation(std::size_t layer) const {
    return layer + 1 == layers_.size() ? Activation::none
           : sigmoid_                  ? Activation::sigmoid
                                       : Activation::relu;
  }

  struct Layer {
    Tensor weights, velocity, bias, bias_velocity;
  };
  bool sigmoid_;
  Tensor inputs_, labels_, loss_;
  std::vector<Layer> layers_;
};

Trainer our_trainer(const Worker& worker, const Network& network, DType type, bool recorded,
                    void (Model::*step)() const = &Model::step) {
  const auto model = std::make_shared<const Model>(worker, network, type);
  const Program program = recorded ? record([&] { std::invoke(step, model); }) : Program();
  return {[=](int steps) {
            for (int i = 0; i < steps; ++i) recorded ? program.run() : std::invoke(step, model);
            worker.synchronize();
          },
          [model] { return model->parameters(); }};
}

void measure(Network network, int timed_steps) {
  fill_in(network);
  const Runtime runtime(
      {.workers = 1, .backend = Backend::cuda, .tf32 = true, .tune_products = true});
  const Worker worker = runtime.worker(0);
  const auto wanted = movement(our_trainer(worker, network, DType::f64, false));
  const auto checked = [&](const std::string& name, const Trainer& trainer) {
    const auto got = movement(trainer);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      // TF32 keeps ten bits, and where that flips a ReLU, a whole term of the gradient changes.
      const double error = bench::relative_error(got[i], {wanted[i].begin(), wanted[i].end()});
      bench::require(error < 0.05,
                     network.name + ", " + name + ": off by " + std::to_string(error));
    }
    return bench::Peer{name, [=] { trainer.train(timed_steps); }};
  };

  std::vector<bench::Peer> settings;
  for (const Trainer& trainer : bench::raw_trainers(network))
    settings.push_back(checked("raw graph", trainer));
  bench::compare(network.name,
                 {bench::fastest(settings),
                  checked("troupe recorded", our_trainer(worker, network, DType::f32, true)),
                  checked("troupe differentiated", our_trainer(worker, network, DType::f32, true,
                                                               &Model::differentiated_step)),
                  checked("troupe", our_trainer(worker, network, DType::f32, false))},
                 /*rounds=*/7, timed_steps, "us a step");
}

}  // namespace

int main() {
  return bench::run([] {
    // Each round takes about a tenth of a second.
    measure(bench::small_network(), /*timed_steps=*/2000);
    measure({"train speech", {440, 2048, 2048, 2048, 2048, 2048, 2048, 3000}, /*sigmoid=*/true},
            /*timed_steps=*/300);
  });
}
