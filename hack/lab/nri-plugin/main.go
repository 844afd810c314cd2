// An NRI plugin for nacelle's tests, built on NRI's own stub. It records each call, and answers as a script says.
//
// Its argument is a directory. There it appends each call to calls.jsonl, and reads script.json anew for each call. The
// script has an action for each method that is to do more than succeed. SIGUSR1 makes the plugin send the request that is
// the answer of the action UpdateContainers.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// action says what to do with the calls of one method.
type action struct {
	Hang   bool
	GiveUp bool `json:"give_up"`
	Exit   bool
	Error  string
	Answer json.RawMessage
}

type plugin struct{ dir string }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// act does what the script has for a method, and fills in the answer.
func (p plugin) act(ctx context.Context, method string, answer proto.Message) error {
	text, err := os.ReadFile(filepath.Join(p.dir, "script.json"))
	check(err)
	var script map[string]action
	check(json.Unmarshal(text, &script))

	todo := script[method]
	switch {
	case todo.Hang:
		time.Sleep(time.Hour)
	case todo.GiveUp:
		<-ctx.Done()
		return ctx.Err()
	case todo.Exit:
		os.Exit(0)
	case todo.Error != "":
		return errors.New(todo.Error)
	case todo.Answer != nil:
		check(protojson.Unmarshal(todo.Answer, answer))
	}
	return nil
}

func (p plugin) record(method string, request proto.Message) {
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request)
	check(err)
	line, err := json.Marshal(map[string]any{"method": method, "request": json.RawMessage(text)})
	check(err)

	file, err := os.OpenFile(filepath.Join(p.dir, "calls.jsonl"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	check(err)
	_, err = file.Write(append(line, '\n'))
	check(errors.Join(err, file.Close()))
}

func (p plugin) handle(ctx context.Context, method string, request, answer proto.Message) error {
	p.record(method, request)
	return p.act(ctx, method, answer)
}

// event handles a call that has no answer.
func (p plugin) event(ctx context.Context, method string, pod *api.PodSandbox, app *api.Container) error {
	return p.handle(ctx, method, &api.StateChangeEvent{Pod: pod, Container: app}, &api.Empty{})
}

func (p plugin) Synchronize(ctx context.Context, pods []*api.PodSandbox, apps []*api.Container) ([]*api.ContainerUpdate, error) {
	answer := &api.SynchronizeResponse{}
	err := p.handle(ctx, "Synchronize", &api.SynchronizeRequest{Pods: pods, Containers: apps}, answer)
	return answer.Update, err
}

func (p plugin) RunPodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	return p.event(ctx, "RunPodSandbox", pod, nil)
}

func (p plugin) UpdatePodSandbox(ctx context.Context, pod *api.PodSandbox, overhead, limits *api.LinuxResources) error {
	request := &api.UpdatePodSandboxRequest{Pod: pod, OverheadLinuxResources: overhead, LinuxResources: limits}
	return p.handle(ctx, "UpdatePodSandbox", request, &api.Empty{})
}

func (p plugin) PostUpdatePodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	return p.event(ctx, "PostUpdatePodSandbox", pod, nil)
}

func (p plugin) StopPodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	return p.event(ctx, "StopPodSandbox", pod, nil)
}

func (p plugin) RemovePodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	return p.event(ctx, "RemovePodSandbox", pod, nil)
}

func (p plugin) CreateContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	answer := &api.CreateContainerResponse{}
	err := p.handle(ctx, "CreateContainer", &api.CreateContainerRequest{Pod: pod, Container: app}, answer)
	return answer.Adjust, answer.Update, err
}

func (p plugin) ValidateContainerAdjustment(ctx context.Context, request *api.ValidateContainerAdjustmentRequest) error {
	return p.handle(ctx, "ValidateContainerAdjustment", request, &api.Empty{})
}

func (p plugin) PostCreateContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) error {
	return p.event(ctx, "PostCreateContainer", pod, app)
}

func (p plugin) StartContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) error {
	return p.event(ctx, "StartContainer", pod, app)
}

func (p plugin) PostStartContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) error {
	return p.event(ctx, "PostStartContainer", pod, app)
}

func (p plugin) UpdateContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container, limits *api.LinuxResources) ([]*api.ContainerUpdate, error) {
	answer := &api.UpdateContainerResponse{}
	err := p.handle(ctx, "UpdateContainer", &api.UpdateContainerRequest{Pod: pod, Container: app, LinuxResources: limits}, answer)
	return answer.Update, err
}

func (p plugin) PostUpdateContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) error {
	return p.event(ctx, "PostUpdateContainer", pod, app)
}

func (p plugin) StopContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) ([]*api.ContainerUpdate, error) {
	answer := &api.StopContainerResponse{}
	err := p.handle(ctx, "StopContainer", &api.StopContainerRequest{Pod: pod, Container: app}, answer)
	return answer.Update, err
}

func (p plugin) RemoveContainer(ctx context.Context, pod *api.PodSandbox, app *api.Container) error {
	return p.event(ctx, "RemoveContainer", pod, app)
}

// updateOnSignal sends the script's updates at each signal, and records the runtime's answer or its error.
func (p plugin) updateOnSignal(runtime stub.Stub, signals <-chan os.Signal) {
	for range signals {
		request := &api.UpdateContainersRequest{}
		check(p.act(context.Background(), "UpdateContainers", request))
		failed, err := runtime.UpdateContainers(request.Update)
		if err != nil {
			p.record("UpdateContainers", &api.OptionalString{Value: err.Error()})
		} else {
			p.record("UpdateContainers", &api.UpdateContainersResponse{Failed: failed})
		}
	}
}

func main() {
	p := plugin{dir: os.Args[1]}
	policy := &api.FailurePolicy{}
	check(p.act(context.Background(), "FailurePolicy", policy))

	// The directory is named like an installed plugin, such as 10-topology.
	index, name, err := api.ParsePluginName(filepath.Base(p.dir))
	check(err)
	runtime, err := stub.New(p, stub.WithPluginIdx(index), stub.WithPluginName(name), stub.WithFailurePolicy(policy))
	check(err)

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	go p.updateOnSignal(runtime, signals)
	check(runtime.Run(context.Background()))
}
