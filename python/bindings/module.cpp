// The module `troupe._core`. It is a thin layer over the public headers.
#include "bindings.hpp"

NB_MODULE(_core, module) {
  using namespace troupe::python;
  // Runtimes and models may live until the process ends.
  nb::set_leak_warnings(false);
  for (const auto bind :
       {bind_errors,   bind_values,       bind_future,      bind_tensor,        bind_worker,
        bind_streams,  bind_group,        bind_distributed, bind_runtime,       bind_elementwise,
        bind_ops,      bind_networks,     bind_images,      bind_programs,      bind_schedule,
        bind_pipeline, bind_update_rules, bind_loader,      bind_optimizer,     bind_data_parallel,
        bind_server,   bind_generation,   bind_files,       bind_imported_model})
    bind(module);
}
