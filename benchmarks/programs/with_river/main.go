// River on pgx. ../common.py describes the orders and the file of start times.
package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

const (
	payloadBytes = 200
	digits       = 10
	connections  = 20 // more than there are callers
)

var (
	ctx       = context.Background()
	functions = []string{"noop0", "noop1", "noop2", "noop3", "noop4"}
	padding   = strings.Repeat("x", payloadBytes-digits)
)

type noop struct {
	Data     string `json:"data"`
	function int
}

func (job noop) Kind() string { return functions[job.function] }

// KindAliases lets one worker take all five functions.
func (noop) KindAliases() []string { return functions[1:] }

type order struct{ First, End, Batch, Callers, Functions int }

func (each order) job(number int) noop {
	return noop{fmt.Sprintf("%0*d%s", digits, number, padding), number % each.Functions}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func publish(driver *riverpgxv5.Driver) {
	client := must(river.NewClient(driver, &river.Config{FetchCooldown: fetchCooldown}))
	send := func(each order, first int) {
		if each.Batch == 1 {
			must(client.Insert(ctx, each.job(first), nil))
			return
		}
		var jobs []river.InsertManyParams
		for number := first; number < min(first+each.Batch, each.End); number++ {
			jobs = append(jobs, river.InsertManyParams{Args: each.job(number)})
		}
		must(client.InsertManyFast(ctx, jobs))
	}
	for orders := json.NewDecoder(os.Stdin); orders.More(); {
		var each order
		check(orders.Decode(&each))
		var calls atomic.Int64
		var callers sync.WaitGroup
		for range each.Callers {
			callers.Go(func() {
				for {
					first := each.First + int(calls.Add(1)-1)*each.Batch
					if first >= each.End {
						return
					}
					send(each, first)
				}
			})
		}
		callers.Wait()
	}
}

// The default of 100 ms would cap a thousand workers at 10,000 jobs a second.
const fetchCooldown = 5 * time.Millisecond

func work(driver *riverpgxv5.Driver) {
	file := must(os.OpenFile(os.Getenv("BENCH_STARTS"), os.O_RDWR, 0))
	size := int(must(file.Stat()).Size())
	starts := must(syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_WRITE, syscall.MAP_SHARED))
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(_ context.Context, job *river.Job[noop]) error {
		number := must(strconv.Atoi(job.Args.Data[:digits]))
		now := float64(time.Now().UnixNano()) / 1e9
		binary.NativeEndian.PutUint64(starts[8*number:], math.Float64bits(now))
		return nil
	}))
	client := must(river.NewClient(driver, &river.Config{
		FetchCooldown:     fetchCooldown,
		FetchPollInterval: 100 * time.Millisecond,
		Queues:            map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 1000}},
		Workers:           workers,
	}))
	check(client.Start(ctx))
	<-client.Stopped()
}

func install(driver *riverpgxv5.Driver) {
	must(must(rivermigrate.New(driver, nil)).Migrate(ctx, rivermigrate.DirectionUp, nil))
}

func main() {
	config := must(pgxpool.ParseConfig(os.Getenv("BENCH_URL")))
	config.MaxConns = connections
	roles := map[string]func(*riverpgxv5.Driver){"install": install, "publish": publish, "work": work}
	roles[os.Args[1]](riverpgxv5.New(must(pgxpool.NewWithConfig(ctx, config))))
}
