// CUDA graphs, and the capture of streams into them. A graph is its own executable.
#include <algorithm>
#include <set>

#include "driver.h"

struct CUgraphNode_st {
  Work work;
  std::vector<CUgraphNode> after;
  CUgraph child = nullptr;
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_KERNEL;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

namespace {

thread_local int captures;

// Of the nodes that are ready, the newest runs first. That exposes a missing edge.
Work InOrder(CUgraph graph) {
  std::vector<Work> order;
  std::set<CUgraphNode> done;
  auto is_ready = [&](CUgraphNode node) {
    auto is_done = [&](CUgraphNode other) { return done.count(other) > 0; };
    return !is_done(node) && std::all_of(node->after.begin(), node->after.end(), is_done);
  };
  while (done.size() < graph->nodes.size()) {
    const CUgraphNode node = *std::find_if(graph->nodes.rbegin(), graph->nodes.rend(), is_ready);
    done.insert(node);
    order.push_back(node->child != nullptr ? InOrder(node->child) : node->work);
  }
  return [order] {
    for (const Work& work : order) {
      if (work) work();
    }
  };
}

CUresult List(const std::vector<CUgraphNode>& nodes, CUgraphNode* results, size_t* count) {
  if (results != nullptr) std::copy_n(nodes.begin(), std::min(*count, nodes.size()), results);
  *count = nodes.size();
  return CUDA_SUCCESS;
}

}  // namespace

bool IsCapturing() { return captures > 0; }

CUgraphNode AddNode(CUgraph graph, std::vector<CUgraphNode> after, Work work) {
  return graph->nodes.emplace_back(new CUgraphNode_st{work, after});
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  *executable = reinterpret_cast<CUgraphExec>(graph);
  return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  Count("graph launches");
  return Enqueue(stream, InOrder(reinterpret_cast<CUgraph>(executable)));
}
CUresult cuGraphDestroy(CUgraph) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_SUCCESS; }
CUresult cuDeviceGraphMemTrim(CUdevice) { return CUDA_SUCCESS; }

CUresult cuGraphExecNodeSetParams(CUgraphExec, CUgraphNode node, CUgraphNodeParams* is) {
  node->type = is->type;
  switch (is->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: {
      const auto& kernel = is->kernel;
      const CUfunction function =
          kernel.func != nullptr ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern);
      return PrepareLaunch(function, {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
                           {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ},
                           kernel.sharedMemBytes, kernel.kernelParams, &node->work);
    }
    case CU_GRAPH_NODE_TYPE_MEMCPY: {
      const CUDA_MEMCPY3D& copy = is->memcpy.copyParams;
      node->work = Copy(copy.dstDevice, copy.srcDevice, copy.WidthInBytes);
      return CUDA_SUCCESS;
    }
    case CU_GRAPH_NODE_TYPE_MEMSET:
      node->work = Fill(is->memset.dst, is->memset.value, is->memset.elementSize, is->memset.width);
      return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_GRAPH: node->child = is->graph.graph; return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_EMPTY: return CUDA_SUCCESS;
    default: return Refuse(CUDA_ERROR_NOT_SUPPORTED, "a node of type " + std::to_string(is->type));
  }
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                        const CUgraphEdgeData*, size_t count, CUgraphNodeParams* parameters) {
  *node = AddNode(graph, {after, after + count}, nullptr);
  return cuGraphExecNodeSetParams(nullptr, *node, parameters);
}
CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                             size_t count) {
  CUgraphNodeParams empty = {CU_GRAPH_NODE_TYPE_EMPTY};
  return cuGraphAddNode(node, graph, after, nullptr, count, &empty);
}
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData*, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i]->after.push_back(from[i]);
  return CUDA_SUCCESS;
}
CUresult cuGraphKernelNodeSetAttribute(CUgraphNode, CUkernelNodeAttrID,
                                       const CUkernelNodeAttrValue*) {
  return CUDA_SUCCESS;
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->type;
  return CUDA_SUCCESS;
}
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return List(graph->nodes, nodes, count);
}
CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  std::vector<CUgraphNode> roots;
  std::copy_if(graph->nodes.begin(), graph->nodes.end(), std::back_inserter(roots),
               [](CUgraphNode node) { return node->after.empty(); });
  return List(roots, nodes, count);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode* after,
                                     const CUgraphEdgeData*, size_t count, CUstreamCaptureMode) {
  stream->capture = graph;
  stream->latest = {after, after + count};
  ++captures;
  return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCaptureToGraph(stream, new CUgraph_st, nullptr, nullptr, 0, mode);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (graph != nullptr) *graph = stream->capture;
  stream->capture = nullptr;
  --captures;
  return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = Resolve(stream)->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** latest,
                                const CUgraphEdgeData** edges, size_t* count) {
  if (id != nullptr) *id = 1;
  if (graph != nullptr) *graph = stream->capture;
  if (latest != nullptr) *latest = stream->latest.data();
  if (edges != nullptr) *edges = nullptr;
  if (count != nullptr) *count = stream->latest.size();
  return cuStreamIsCapturing(stream, status);
}
