// CUDA graphs, and the capture of streams into them.
//
// Nodes run in the order in which they were made, whatever their dependencies. An executable graph
// is the graph itself, and none is ever freed.
#include "driver.h"

struct CUgraphNode_st {
  Work work;
  CUgraph child = nullptr;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

namespace {

using Dependencies = const CUgraphNode*;

void run_graph(CUgraph graph) {
  for (CUgraphNode node : graph->nodes) {
    if (node->child) {
      run_graph(node->child);
    } else if (node->work) {
      add_to_count("graph nodes run", 1);
      node->work();
    }
  }
}

// The driver has two versions of the parameters of kernels and of fills, with the same fields.
template <class Parameters> Work kernel_work(const Parameters& p) {
  return launching(p.func ? p.func : reinterpret_cast<CUfunction>(p.kern),
                   {p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ},
                   p.sharedMemBytes, p.kernelParams);
}

template <class Parameters> Work fill_work(const Parameters& p) {
  return filling(p.dst, p.value, p.elementSize, p.width);
}

Work copy_work(const CUDA_MEMCPY3D& p) {
  return copying(p.dstDevice, Side::kCard, p.srcDevice, Side::kCard, p.WidthInBytes);
}

Work any_work(const CUgraphNodeParams& p) {
  switch (p.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return kernel_work(p.kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return copy_work(p.memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return fill_work(p.memset);
    case CU_GRAPH_NODE_TYPE_EMPTY:
      return [] {};
    default:
      return [type = p.type] { fault("the simulator lacks graph nodes of type %d", type); };
  }
}

CUresult update_node(CUgraphNode node, Work work) {
  node->work = std::move(work);
  count("nodes updated");
  return CUDA_SUCCESS;
}

}  // namespace

CUresult add_node(CUgraphNode* node, CUgraph graph, Work work, CUgraph child) {
  graph->nodes.push_back(new CUgraphNode_st{std::move(work), child});
  if (node) *node = graph->nodes.back();
  count("nodes made");
  return CUDA_SUCCESS;
}

API CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

API CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  *executable = reinterpret_cast<CUgraphExec>(graph);
  count("graphs instantiated");
  return CUDA_SUCCESS;
}

API CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return submit(stream, "graph launches",
                [=] { run_graph(reinterpret_cast<CUgraph>(executable)); });
}

SUCCEEDS(cuGraphDestroy(CUgraph))
SUCCEEDS(cuGraphExecDestroy(CUgraphExec))
SUCCEEDS(cuGraphUpload(CUgraphExec, CUstream))
SUCCEEDS(cuDeviceGraphMemTrim(CUdevice))
SUCCEEDS(cuGraphAddDependencies(CUgraph, Dependencies, Dependencies, const CUgraphEdgeData*,
                                size_t))
SUCCEEDS(cuGraphKernelNodeSetAttribute(CUgraphNode, CUkernelNodeAttrID,
                                       const CUkernelNodeAttrValue*))
SUCCEEDS(cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*))

// Reading a graph

API CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  if (nodes) std::copy_n(graph->nodes.begin(), std::min(*count, graph->nodes.size()), nodes);
  *count = graph->nodes.size();
  return CUDA_SUCCESS;
}

API CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = graph->nodes.empty() ? 0 : 1;
  if (nodes && *count) *nodes = graph->nodes[0];
  return CUDA_SUCCESS;
}

API CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->child ? CU_GRAPH_NODE_TYPE_GRAPH : CU_GRAPH_NODE_TYPE_KERNEL;
  return CUDA_SUCCESS;
}

API CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* child) {
  *child = node->child;
  return CUDA_SUCCESS;
}

// Adding nodes

API CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, Dependencies, size_t) {
  return add_node(node, graph, {});
}

API CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, Dependencies, size_t,
                                  const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return add_node(node, graph, kernel_work(*parameters));
}

API CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, Dependencies, size_t,
                                  const CUDA_MEMCPY3D* parameters, CUcontext) {
  return add_node(node, graph, copy_work(*parameters));
}

API CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, Dependencies, size_t,
                                  const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  return add_node(node, graph, fill_work(*parameters));
}

API CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, Dependencies, size_t,
                                      CUgraph child) {
  return add_node(node, graph, {}, child);
}

API CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, Dependencies, const CUgraphEdgeData*,
                            size_t, CUgraphNodeParams* parameters) {
  if (parameters->type == CU_GRAPH_NODE_TYPE_GRAPH)
    return add_node(node, graph, {}, parameters->graph.graph);
  return add_node(node, graph, any_work(*parameters));
}

// Updating nodes

API CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node,
                                            const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return update_node(node, kernel_work(*parameters));
}

API CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec, CUgraphNode node,
                                            const CUDA_MEMCPY3D* parameters, CUcontext) {
  return update_node(node, copy_work(*parameters));
}

API CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec, CUgraphNode node,
                                            const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  return update_node(node, fill_work(*parameters));
}

API CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec, CUgraphNode node, CUgraph child) {
  node->child = child;
  count("child graphs updated");
  return CUDA_SUCCESS;
}

API CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                      CUgraphNodeParams* parameters) {
  if (node->child)
    return cuGraphExecChildGraphNodeSetParams(executable, node, parameters->graph.graph);
  return update_node(node, any_work(*parameters));
}

// Capturing streams

API CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, Dependencies,
                                         const CUgraphEdgeData*, size_t, CUstreamCaptureMode) {
  stream->capture = graph;
  count("captures");
  return CUDA_SUCCESS;
}

API CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCaptureToGraph(stream, new CUgraph_st, nullptr, nullptr, 0, mode);
}

API CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  return CUDA_SUCCESS;
}

API CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = capture_of(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

API CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*,
                                    CUgraph* graph, Dependencies* last, const CUgraphEdgeData**,
                                    size_t* count) {
  CUgraph capture = capture_of(stream);
  bool has_nodes = capture && !capture->nodes.empty();
  if (graph) *graph = capture;
  if (count) *count = has_nodes ? 1 : 0;
  if (last && has_nodes) *last = &capture->nodes.back();
  return cuStreamIsCapturing(stream, status);
}
